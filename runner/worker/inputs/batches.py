"""Writes the token rows of a run."""

from __future__ import annotations

import itertools
import json
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from ...protocol.input_facts import read_facts, write_facts
from ...protocol.task_specs import BatchesSpec
from ..context import Context
from ..errors import UnusableError
from . import corpus
from .layouts import LAYOUTS, TokenSequence, even
from .rows import ROWS_FILE, file_digest

Encode = Callable[[str], Sequence[int]]


def run(context: Context, fields: dict[str, Any]) -> None:
    spec = BatchesSpec(**fields)
    encode = _tokenizer(Path(spec.weights))
    splits = {
        "train": LAYOUTS[spec.layout](_documents(spec, "train", encode), spec.train_rows, spec.seq_len),
        # Always even: drivers average an evaluation in different ways, which agree only then.
        "eval": even(_documents(spec, "eval", encode), spec.eval_rows, spec.seq_len),
    }
    path = Path(spec.folder) / ROWS_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({f"{split}.{name}": one for split, columns in splits.items() for name, one in columns.items()}, path)
    write_facts(path.parent, digest=file_digest([path]))


def _tokenizer(weights: Path) -> Encode:
    if not read_facts(weights).get("has_tokenizer"):
        return str.encode
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(weights)
    return lambda text: tokenizer(text, add_special_tokens=False)["input_ids"]


def _documents(spec: BatchesSpec, split: str, encode: Encode) -> Iterator[TokenSequence]:
    draw = random.Random(f"{split} {spec.seed}")
    if spec.documents is None:
        for text in corpus.documents(f"{split} {spec.seed}", shifted=True):
            tokens = encode(text)
            if spec.layout != "even" and split == "train":  # of many lengths, and shorter than a row
                tokens = tokens[: 2 + int(draw.random() * (min(len(tokens), spec.seq_len) - 1))]
            yield TokenSequence(tokens, prompt=int(draw.random() * len(tokens) / 2))
    pairs = json.loads(Path(spec.documents or "").read_bytes())["documents"]
    draw.shuffle(pairs)
    too_short = 0
    for prompt, text in itertools.cycle(pairs):
        asked = list(encode(prompt))
        tokens = [*asked, *encode(text)]
        too_short = too_short + 1 if len(tokens) < 2 else 0
        if too_short == len(pairs):
            raise UnusableError("no document of data= has two tokens. Give longer texts.")
        if not too_short:
            yield TokenSequence(tokens, len(asked))

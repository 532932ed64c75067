"""The task that writes the token rows which every cell of a model trains and evaluates on."""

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
from .. import objectives
from ..context import Context
from ..errors import UnusableError
from ..inputs import corpus
from ..inputs.layouts import TokenSequence
from ..inputs.rows import ROWS_FILE, file_digest

Encode = Callable[[str], Sequence[int]]


def run(context: Context, fields: dict[str, Any]) -> None:
    """Fills the spec's folder. Raises `UnusableError` if the user's documents are all too short."""
    spec = BatchesSpec(**fields)
    objective = objectives.find(spec.objective)
    encode = _tokenizer(Path(spec.weights))
    splits = {
        "train": objective.lay_out(spec.layout, _documents(spec, "train", encode), spec.train_rows, spec.seq_len),
        # Always even: drivers average an evaluation in different ways, which agree only then.
        "eval": objective.lay_out("even", _documents(spec, "eval", encode), spec.eval_rows, spec.seq_len),
    }
    path = Path(spec.folder) / ROWS_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors: dict[str, Any] = {}
    for split, columns in splits.items():
        tensors |= {f"{split}.{name}": column for name, column in columns.items()}
    save_file(tensors, path)
    write_facts(path.parent, digest=file_digest([path]))


def _tokenizer(weights: Path) -> Encode:
    if not read_facts(weights).get("has_tokenizer"):
        return str.encode
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(weights)
    return lambda text: tokenizer(text, add_special_tokens=False)["input_ids"]


def _documents(spec: BatchesSpec, split: str, encode: Encode) -> Iterator[TokenSequence]:
    """An endless stream."""
    generator = random.Random(f"{split} {spec.seed}")
    if spec.documents is None:
        return _built_in_documents(spec, split, encode, generator)
    return _user_documents(Path(spec.documents), encode, generator)


def _built_in_documents(
    spec: BatchesSpec, split: str, encode: Encode, generator: random.Random
) -> Iterator[TokenSequence]:
    for text in corpus.documents(f"{split} {spec.seed}", shifted=True):
        tokens = encode(text)
        if spec.layout != "even" and split == "train":  # these layouts need documents of many lengths, within a row's
            longest = min(len(tokens), spec.seq_len)
            tokens = tokens[: 2 + int(generator.random() * (longest - 1))]
        yield TokenSequence(tokens, prompt=int(generator.random() * len(tokens) / 2))


def _user_documents(file: Path, encode: Encode, generator: random.Random) -> Iterator[TokenSequence]:
    pairs = json.loads(file.read_bytes())["documents"]
    generator.shuffle(pairs)
    too_short_in_a_row = 0
    for prompt, text in itertools.cycle(pairs):
        prompt_tokens = list(encode(prompt))
        tokens = [*prompt_tokens, *encode(text)]
        if len(tokens) >= 2:
            too_short_in_a_row = 0
            yield TokenSequence(tokens, len(prompt_tokens))
            continue
        too_short_in_a_row += 1
        if too_short_in_a_row == len(pairs):
            raise UnusableError("no document of data= has two tokens. Give longer texts.")

"""The task that writes the token rows which every cell of a model trains and evaluates on."""

from __future__ import annotations

import functools
import itertools
import json
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers
from safetensors.torch import save_file

from ...protocol.input_facts import read_facts, write_facts
from ...protocol.task_specs import BatchesSpec
from .. import objectives
from ..context import Context
from ..errors import UnsupportedError, UnusableError
from ..inputs import corpus
from ..inputs.layouts import TokenSequence
from ..inputs.rows import ROWS_FILE, file_digest
from ..models import remote_code

Encode = Callable[[str], Sequence[int]]


def run(context: Context, fields: dict[str, Any]) -> None:
    """Fills the spec's folder. It cannot if the model takes no such rows, or the user's texts are too short."""
    spec = BatchesSpec(**fields)
    facts = read_facts(Path(spec.weights))
    objective = objectives.of(spec.weights)
    if spec.layout not in objective.layouts:
        raise UnsupportedError(f"the task {facts['task']} has no {spec.layout} rows for a {facts['architecture']}.")
    if spec.layout == "packed" and not facts.get("can_pack", True):
        raise UnsupportedError(f"{facts['architecture']} does not keep packed documents apart by their positions.")
    encode: Encode = str.encode
    if facts["has_tokenizer"]:
        remote_code.register(spec.weights)
        tokenizer = transformers.AutoTokenizer.from_pretrained(spec.weights, trust_remote_code=bool(facts["auto_map"]))
        encode = functools.partial(tokenizer.encode, add_special_tokens=False)
        if tokenizer.mask_token_id is not None:
            objective = type(objective)(replace(objective.row_format, mask_token=tokenizer.mask_token_id))
    splits = {
        "train": objective.lay_out(spec.layout, _documents(spec, "train", encode), spec.train_rows, spec.seq_len),
        # Always even: drivers average an evaluation in different ways, which agree only then.
        "eval": objective.lay_out("even", _documents(spec, "eval", encode), spec.eval_rows, spec.seq_len),
    }
    path = Path(spec.folder) / ROWS_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors: dict[str, Any] = {}
    for split, columns in splits.items():
        tensors |= {f"{split}.{name}": column.contiguous() for name, column in columns.items()}
    save_file(tensors, path)
    write_facts(path.parent, digest=file_digest([path]))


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

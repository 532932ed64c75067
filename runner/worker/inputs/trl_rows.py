"""The rows of a TRL cell: as tokens for its reference, and as the text that TRL must turn into those same tokens.

Token N is written `<N>`. Token 0 ends a text and also pads it, as with most models that have no token for padding.
"""

from __future__ import annotations

from typing import Any

import torch

from . import layouts
from .layouts import IGNORED, Columns

END = 0
IMAGE = "pixel_values"  # the one column of media that a row may have
# An answer ends in the end token, and nothing else is added. With an image, a message's content is a list of parts.
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% set text = message.content if message.content is string else message.content[-1].text %}"
    "{% if message.role == 'assistant' %}{% generation %}{{ text }}<0>{% endgeneration %}"
    "{% else %}{{ text }}{% endif %}{% endfor %}"
)
_SHORTEST = 4  # a prompt, two tokens of an answer, and the end


def with_their_endings(columns: Columns, trainer: str) -> Columns:
    """Ends each row with the end token. Padded rows, and those for DPO, begin with a prompt that has no labels.

    An image's tokens are part of the prompt. For DPO each row also gets a rejected answer: its own, reversed and one
    token shorter.
    """
    changed = {name: column for name, column in columns.items() if name.endswith(IMAGE)}
    for split in ("train", "eval"):
        stored = {name.partition(".")[2]: column for name, column in columns.items() if name.startswith(split)}
        has_prompts = trainer == "dpo" or "attention_mask" in stored
        width = stored["input_ids"].shape[1]
        text_begins = int((stored["labels"] != IGNORED).any(dim=0).nonzero()[0]) if IMAGE in stored else 0
        rows = []
        for index, tokens in enumerate(stored["input_ids"].clamp(min=END + 1).tolist()):
            length = max(text_begins + _SHORTEST, layouts.row_length(stored, index))
            prompt = tokens[: text_begins + (length - text_begins) // 3] if has_prompts else []
            answer = tokens[len(prompt) : length - 1]
            row = _row(prompt, answer, width)
            if trainer == "dpo":
                row |= {f"rejected_{name}": value for name, value in _row(prompt, answer[:0:-1], width).items()}
            rows.append(row)
        changed |= {f"{split}.{name}": torch.tensor([row[name] for row in rows]) for name in rows[0]}
    return changed


def _row(prompt: list[int], answer: list[int], width: int) -> dict[str, list[int]]:
    length = len(prompt) + len(answer) + 1
    padding = width - length
    return {
        "input_ids": [*prompt, *answer, END] + [END] * padding,
        "attention_mask": [1] * length + [0] * padding,
        "labels": [IGNORED] * len(prompt) + [*answer, END] + [IGNORED] * padding,
    }


def as_example(row: Columns, form: str) -> dict[str, Any]:
    """One record of a TRL dataset. `form` is the cell's loop."""
    if form == "tokenized_dataset":
        length = int(row["attention_mask"].sum())
        mask = (row["labels"][:length] != IGNORED).long().tolist()
        return {"input_ids": row["input_ids"][:length].tolist(), "completion_mask": mask}
    prompt = _text(row["input_ids"][(row["labels"] == IGNORED) & row["attention_mask"].bool()])
    answers = {"completion": _text(row["labels"])}
    if "rejected_labels" in row:
        answers = {"chosen": answers["completion"], "rejected": _text(row["rejected_labels"])}
    if form == "formatted_dataset":
        return {"document": answers["completion"]}
    if form not in ("chat_dataset", "implicit_prompt") and IMAGE not in row:
        return {"prompt": prompt, **answers} if prompt else {"text": answers["completion"]}
    question = [{"role": "user", "content": prompt}]
    turns = {name: [{"role": "assistant", "content": text}] for name, text in answers.items()}
    images = {"images": [row[IMAGE].flatten().tolist()]} if IMAGE in row else {}
    if form == "implicit_prompt":
        return {name: question + answer for name, answer in turns.items()}
    return {"prompt": question, **turns, **images} if prompt else {"messages": turns["completion"]}


def _text(tokens: Any) -> str:
    """Without the end token, which TRL is to add."""
    return "".join(f"<{token}>" for token in tokens.tolist() if token not in (END, IGNORED))


def processing_class(vocabulary_size: int, row: Columns) -> Any:
    """What TRL is to turn examples into rows like this one with: a tokenizer, or for images a processor."""
    from transformers import ProcessorMixin

    class Processor(ProcessorMixin):  # type: ignore[misc]
        """An image is given as its pixel values, and the text already has its tokens."""

        attributes = ("tokenizer",)
        tokenizer_class = "AutoTokenizer"

        def __init__(self, tokenizer: Any, chat_template: str) -> None:
            super().__init__(tokenizer, chat_template=chat_template)

        def __call__(self, images: Any = None, text: Any = None, **options: Any) -> Any:
            batch = self.tokenizer(text, **options)
            if images:
                batch[IMAGE] = torch.tensor(images).view(-1, *row[IMAGE].shape)
            return batch

    tokenizer = _tokenizer(vocabulary_size)
    return Processor(tokenizer, CHAT_TEMPLATE) if IMAGE in row else tokenizer


def _tokenizer(vocabulary_size: int) -> Any:
    """It reads `<N>` as token N."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    words = {f"<{token}>": token for token in range(vocabulary_size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token=f"<{END}>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"<\d+>"), behavior="isolated")
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=f"<{END}>",
        pad_token=f"<{END}>",
        chat_template=CHAT_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )

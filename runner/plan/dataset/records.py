"""Finds the prompt and the text to learn in one record of the user's data: a JSON object, or a row of a table."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from runner.errors import UsageError

Document = tuple[str, str]  # a prompt, which may be empty, and the text to learn

CHAT_FIELDS = ("messages", "conversations")
FORMS = '"text", a "prompt" and "completion", an "instruction" and "output", "messages" or "conversations"'
_PROMPT_AND_ANSWER_FIELDS = [
    (("prompt",), "completion"),
    (("prompt",), "response"),
    (("instruction", "input"), "output"),
    (("question",), "answer"),
]
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names


def field_name(key: str) -> str:
    """Normalizes a JSON key or a column's title, so that case and padding do not matter."""
    return key.strip().lower()


def usable_fields(names: Collection[str]) -> set[str]:
    """Selects the field names that a document can be made from."""
    usable = {"text", *CHAT_FIELDS}
    for prompt_keys, answer_key in _PROMPT_AND_ANSWER_FIELDS:
        if prompt_keys[0] in names and answer_key in names:
            usable |= {*prompt_keys, answer_key}
    return usable.intersection(names)


def to_document(record: Any, where: str) -> Document:
    """Makes a document from the first of the record's forms that has any text.

    A record whose fields are empty gives an empty document. One in no known form raises UsageError.
    """
    if isinstance(record, str):
        return "", record
    if not isinstance(record, dict):
        raise UsageError(f"{where} is not a JSON object. Give each a {FORMS}.")
    fields = _normalized_fields(record)
    readings = [_from_text_field(fields)]
    readings += [_from_pair(fields, prompt_keys, answer_key) for prompt_keys, answer_key in _PROMPT_AND_ANSWER_FIELDS]
    readings += [_from_chat(fields, key) for key in CHAT_FIELDS]
    documents = [document for document in readings if document is not None]
    if not documents:
        keys = ", ".join(record) or "no keys"
        raise UsageError(f"{where} has no text that can be used among: {keys:.300}. Give each a {FORMS}.")
    return next(filter(has_text, documents), ("", ""))


def has_text(document: Document) -> bool:
    """Tells whether a document has anything to learn."""
    _, text = document
    return bool(text.strip())


def _normalized_fields(record: dict[str, Any]) -> dict[str, Any]:
    return {field_name(key): "" if value is None else value for key, value in record.items()}


def _from_text_field(fields: dict[str, Any]) -> Document | None:
    text = _as_text(fields.get("text"))
    return None if text is None else ("", text)


def _from_pair(fields: dict[str, Any], prompt_keys: tuple[str, ...], answer_key: str) -> Document | None:
    required_key, *optional_keys = prompt_keys
    prompt_parts = [_field_text(fields.get(required_key), "\n")]
    prompt_parts += [_field_text(fields.get(key, ""), "\n") for key in optional_keys]
    answer = _field_text(fields.get(answer_key), "")
    if answer is None or None in prompt_parts:
        return None
    return "".join(part for part in prompt_parts if part), answer


def _from_chat(fields: dict[str, Any], key: str) -> Document | None:
    lines = _message_lines(fields.get(key))
    if lines is None:
        return None
    if not lines:
        return "", ""
    system = _as_text(fields.get("system")) if key == "conversations" else None
    opening = f"system: {system}\n" if system else ""
    return opening + "".join(lines[:-1]), lines[-1]


def _field_text(value: Any, ending: str) -> str | None:
    """Reads a prompt or an answer: either text, which gets `ending` appended, or a list of messages."""
    lines = _message_lines(value)
    if lines is not None:
        return "".join(lines)
    text = _as_text(value)
    return text + ending if text else text


def _message_lines(messages: Any) -> list[str] | None:
    """Formats a line for each message that has text. Returns None if these are not messages."""
    if not isinstance(messages, list):
        return None
    lines = []
    for message in messages:
        if not isinstance(message, dict):
            return None
        fields = _normalized_fields(message)
        text = _message_text(fields)
        if text is None:
            return None
        role = fields.get("role") or _ROLES.get(str(fields.get("from")).lower()) or fields.get("from") or "user"
        if text:
            lines.append(f"{role}: {text}\n")
    return lines


def _message_text(fields: dict[str, Any]) -> str | None:
    for key in ("content", "value"):
        if key in fields:
            return _as_text(fields[key])
    return "" if "tool_calls" in fields else None


def _as_text(value: Any) -> str | None:
    """Reads text, a number, or a list of typed parts, leaving out images and the like. None for anything else."""
    if isinstance(value, (str, int, float)) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, list) and all(isinstance(part, dict) and {"type", "text"} & part.keys() for part in value):
        return "\n".join(part["text"] for part in value if isinstance(part.get("text"), str))
    return None

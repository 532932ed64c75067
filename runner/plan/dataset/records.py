"""Finds the prompt and the text to learn in one record of the user's data: a JSON object, or a row of a table."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from runner.errors import UsageError

Document = tuple[str, str]  # a prompt, which may be empty, and the text to learn

CHATS = ("messages", "conversations")
FORMS = '"text", a "prompt" and "completion", an "instruction" and "output", "messages" or "conversations"'
_PAIRS = [
    (("prompt",), "completion"),
    (("prompt",), "response"),
    (("instruction", "input"), "output"),
    (("question",), "answer"),
]
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names


def field_name(key: str) -> str:
    return key.strip().lower()


def usable_fields(names: Collection[str]) -> set[str]:
    """Those of the field names that a document can be made from."""
    usable = {"text", *CHATS}
    for asking, answer in _PAIRS:
        if asking[0] in names and answer in names:
            usable |= {*asking, answer}
    return usable.intersection(names)


def document(record: Any, where: str) -> Document:
    """From the first form that has any text. A record whose fields are empty gives an empty document."""
    if isinstance(record, str):
        return "", record
    if not isinstance(record, dict):
        raise UsageError(f"{where} is not a JSON object. Give each a {FORMS}.")
    fields = _fields(record)
    forms = [_plain(fields), *(_pair(fields, *pair) for pair in _PAIRS), *(_chat(fields, key) for key in CHATS)]
    found = [form for form in forms if form]
    if not found:
        keys = ", ".join(record) or "no keys"
        raise UsageError(f"{where} has no text that can be used among: {keys:.300}. Give each a {FORMS}.")
    return next(filter(has_text, found), ("", ""))


def has_text(found: Document) -> bool:
    return bool(found[1].strip())


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    return {field_name(key): "" if value is None else value for key, value in record.items()}


def _plain(fields: dict[str, Any]) -> Document | None:
    text = _text(fields.get("text"))
    return None if text is None else ("", text)


def _pair(fields: dict[str, Any], asking: tuple[str, ...], answer: str) -> Document | None:
    prompt = [_passage(fields.get(asking[0]), "\n"), *(_passage(fields.get(key, ""), "\n") for key in asking[1:])]
    text = _passage(fields.get(answer), "")
    if text is None or None in prompt:
        return None
    return "".join(filter(None, prompt)), text


def _chat(fields: dict[str, Any], key: str) -> Document | None:
    turns = _turns(fields.get(key))
    if turns is None:
        return None
    if not turns:
        return "", ""
    system = _text(fields.get("system")) if key == "conversations" else None
    opening = f"system: {system}\n" if system else ""
    return opening + "".join(turns[:-1]), turns[-1]


def _passage(value: Any, ending: str) -> str | None:
    """One side of a pair: text, which gets `ending`, or a list of messages."""
    turns = _turns(value)
    if turns is not None:
        return "".join(turns)
    text = _text(value)
    return text + ending if text else text


def _turns(messages: Any) -> list[str] | None:
    """A line for each message that has text, or None if these are not messages."""
    if not isinstance(messages, list):
        return None
    turns = []
    for message in messages:
        if not isinstance(message, dict):
            return None
        fields = _fields(message)
        text = _text(fields.get("content", fields.get("value", "" if "tool_calls" in fields else None)))
        if text is None:
            return None
        role = fields.get("role") or _ROLES.get(str(fields.get("from")).lower()) or fields.get("from") or "user"
        if text:
            turns.append(f"{role}: {text}\n")
    return turns


def _text(value: Any) -> str | None:
    """Text, a number, or a list of typed parts, of which images and the like are left out."""
    if isinstance(value, (str, int, float)) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, list) and all(isinstance(part, dict) and {"type", "text"} & part.keys() for part in value):
        return "\n".join(part["text"] for part in value if isinstance(part.get("text"), str))
    return None

"""Parses hand-written JSON. A slip with only one meaning is tolerated, and any other is an error with its position.

No library does both: json tolerates nothing, and hjson reads `True,` and `${stage},` as text.
"""

from __future__ import annotations

import json
import math
import re
from typing import Any

from runner.config.document import MAX_DEPTH, PLACEHOLDER, Document, Keys
from runner.errors import UsageError

_COMMENT = re.compile(r"(?://|#)[^\n]*|/\*.*?\*/", re.DOTALL)
_SPACE = re.compile(r"[\s\u200b\ufeff]*")
_TEXT = re.compile(r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'""")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,30})(?P<real>(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?)(?![\w.])")
_WORD = re.compile(r"[A-Za-z_]\w*")
_WORDS = {"true": True, "false": False, "null": None}
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def is_json_shaped(document: Document) -> bool:
    """Tell whether the text begins with a brace or a bracket, after any comments."""
    return _Parser(Document(document.path, document.text)).peek() in ("{", "[")


def parse(document: Document) -> None:
    """Parse a document's text into its `content`. Raises UsageError for a slip that cannot be tolerated."""
    parser = _Parser(document)
    if parser.peek() != "{":
        raise parser.unexpected("the opening brace {")
    document.content = parser.value(())
    if parser.peek():
        raise document.error_at(
            parser.offset, "this follows the config's last brace. Remove it, or a } too many above."
        )


class _Parser:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._text = document.text
        self.offset = 0
        self._likely_unclosed: int | None = None  # the first bracket whose closer is indented less than it

    def peek(self) -> str:
        """The next character that counts, or nothing at the end."""
        while True:
            if (space := self._consume(_SPACE)) and not space.isascii():
                self._document.tolerate(self.offset, "DeepSpeed misreads its non-breaking or invisible spaces.")
            start = self.offset
            if self._consume(_COMMENT) is None:
                return self._text[self.offset : self.offset + 1]
            self._document.tolerate(start, "transformers and accelerate reject comments in JSON.")

    def value(self, keys: Keys) -> Any:
        first = self.peek()
        start = self.offset
        if first in ("{", "[") and not self._text.startswith("{{ ", start):
            return self._container(keys, "}" if first == "{" else "]")
        if (text := self._string()) is not None:
            return text
        if number := _NUMBER.match(self._text, start):
            self.offset = number.end()
            if not math.isfinite(float(number[0])):
                raise self._document.error_at(start, f"{number[0]} is too large for a number.")
            return float(number[0]) if number["real"] else int(number[0])
        word = self._consume(_WORD)
        if word in _PYTHON_WORDS:
            self._document.tolerate(start, "DeepSpeed reads Python's True, False and None as text. Write true.")
        if word in _WORDS | _PYTHON_WORDS:
            return (_WORDS | _PYTHON_WORDS)[word]
        self.offset = start
        if word:
            raise self._document.error_at(start, f'{word} is not a value. If it is text, quote it: "{word}".')
        raise self.unexpected("a value")

    def unexpected(self, wanted: str) -> UsageError:
        rest_of_line = self._text[self.offset :].partition("\n")[0].strip()[:40]
        if placeholder := PLACEHOLDER.match(self._text, self.offset):
            return self._document.placeholder_error(self.offset, placeholder[0])
        causes = {
            "/*": "this comment is never closed. End it with */.",
            "/": "a stray /. Remove it, or write // to make the line a comment.",
            **dict.fromkeys("\u201c\u201d\u2018\u2019", 'a curly quote. Use a straight one: ".'),
        }
        cause = next((cause for start, cause in causes.items() if rest_of_line.startswith(start)), None)
        return self._document.error_at(
            self.offset, cause or f"expected {wanted}, and found {rest_of_line or 'the end of the file'}"
        )

    def _container(self, keys: Keys, closer: str) -> Any:
        if len(keys) >= MAX_DEPTH:
            raise self._document.depth_error(self.offset)
        if keys and self._text.startswith("{{", self.offset):
            raise self.unexpected("a value")
        opened = self.offset
        items: dict[str, Any] = {}
        comma = None  # the offset of a comma that no item has followed yet
        self.offset += 1
        while self._next_within(opened, closer) != closer:
            key = self._key(keys) if closer == "}" else str(len(items))
            items[key] = self.value((*keys, key))
            ended = self.offset
            comma = None
            following = self._next_within(opened, closer)
            if following == ",":
                comma = self.offset
                self.offset += 1
            elif following != closer:
                if _TEXT.match(self._text, self.offset) or following.isalnum() or following in "{[":
                    raise self._document.error_at(ended, "a comma is missing here. Add it.")
                raise self.unexpected(f"a comma or {closer}")
        if comma is not None:
            self._document.tolerate(comma, "transformers and accelerate reject trailing commas.")
        if self._likely_unclosed is None and self._indent(self.offset) < self._indent(opened):
            self._likely_unclosed = opened
        self.offset += 1
        return items if closer == "}" else list(items.values())

    def _next_within(self, opened: int, closer: str) -> str:
        if following := self.peek():
            return following
        likely = self._document.line(opened if self._likely_unclosed is None else self._likely_unclosed)
        problem = f"a closing {'brace' if closer == '}' else 'bracket'} {closer} is missing"
        raise self._document.error_at(len(self._text.rstrip()), f"{problem}, probably for line {likely}. Add it.")

    def _key(self, keys: Keys) -> str:
        start = self.offset
        key = self._string()
        if key is None:
            key = self._consume(_WORD)
            if key is None:
                raise self.unexpected("a key")
            self._document.tolerate(start, "transformers and accelerate reject keys without quotes.")
        if self.peek() != ":":
            raise self.unexpected(f"a colon after {key}")
        self.offset += 1
        self._document.record_key((*keys, key), start)
        return key

    def _string(self) -> str | None:
        start = self.offset
        if (quoted := self._consume(_TEXT)) is None:
            if self._text.startswith(('"', "'"), start):
                raise self._document.error_at(start, "this quote is not closed on its line. Close it.")
            return None
        if quoted[0] == "'":
            self._document.tolerate(start, "transformers and accelerate reject single quotes.")
            requoted = {"\\'": "'", '"': '\\"'}
            quoted = '"' + re.sub(r'\\.|"', lambda match: requoted.get(match[0], match[0]), quoted[1:-1]) + '"'
        try:
            return str(json.loads(quoted, strict=False))
        except json.JSONDecodeError as error:
            raise self._document.error_at(start + error.pos, "a backslash that escapes nothing. Double it.") from None

    def _consume(self, pattern: re.Pattern[str]) -> str | None:
        if match := pattern.match(self._text, self.offset):
            self.offset = match.end()
        return match[0] if match else None

    def _indent(self, offset: int) -> int:
        line = self._text[self._text.rfind("\n", 0, offset) + 1 : offset][:200].expandtabs(4)
        return len(line) - len(line.lstrip())

"""report.md. Whatever came from a user or a log is escaped, so that it stays text."""

from __future__ import annotations

import re
from pathlib import Path

import jinja2

from runner.judge.verdict import Verdict
from runner.report import (
    architectures,
    changes,
    costs,
    coverage,
    logged_series,
    next_step,
    rerun_commands,
    scope,
    wording,
)
from runner.store.attempt import Evidence
from runner.store.manifest import Manifest

_MAX_BYTES = 64_900  # the limit of a comment on a pull request, less the note of the file's format
_ROW_LIMITS = (400, 100, 30, 10, 3, 1)  # for each table and list. The first with which the report fits is used
_SEE_HTML = "report.html has the rest."


class _Markup(str):
    """Markdown that we made, which is not escaped again."""


def render(manifest: Manifest, verdict: Verdict, evidence: Evidence) -> str:
    """Returns the text of report.md, shortened until it fits in a comment on a pull request."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        finalize=escape,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"fenced": fenced, "markup": _Markup, "figure": wording.figure}
    template = environment.get_template("report.md.jinja")
    stack_facts = {stack.name: evidence.stack_facts(stack.name) for stack in manifest.stacks}
    context = {
        "manifest": manifest,
        "verdict": verdict,
        "evidence": evidence,
        "facts": {name: facts for name, facts in stack_facts.items() if facts},
        "changes": {stack.name: evidence.changes(stack.name) for stack in manifest.stacks},
        "see_html": _SEE_HTML,
        "wording": wording,
        "architectures": architectures,
        "code_changes": changes,
        "coverage": coverage,
        "costs": costs,
        "logged_series": logged_series,
        "next_step": next_step,
        "rerun_commands": rerun_commands,
        "scope": scope,
    }
    for max_rows in _ROW_LIMITS:
        text = template.render(max_rows=max_rows, **context)
        if len(text.encode(errors="replace")) < _MAX_BYTES:
            return text
    return _truncate(text)


def _truncate(text: str) -> str:
    start = text.encode(errors="replace")[: _MAX_BYTES - 100].decode(errors="ignore")
    whole_lines = start.rpartition("\n")[0]
    return f"{whole_lines}\n\n{_SEE_HTML}\n"


def escape(value: object) -> str:
    """Makes any value one line of text that Markdown shows as it is."""
    if isinstance(value, _Markup):
        return value
    one_line = " ".join(str(value).split())
    # An underscore inside a word is no emphasis, and most names here have one.
    text = re.sub(r"[\\`*\[\]<|~&$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line)
    # In a comment, @name and #123 would notify a user or an issue. A zero-width space prevents that.
    return re.sub(r"(?<!\w)[@#](?=\w)", r"\g<0>&#8203;", text)


def fenced(text: str, shorten: bool = True) -> _Markup:
    """Puts text in a code block, whose fence is longer than any run of backticks in it."""
    longest_run = max((len(run) for run in re.findall(r"`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    body = wording.shorten_traceback(text) if shorten else text
    return _Markup(f"{fence}text\n{body}\n{fence}")

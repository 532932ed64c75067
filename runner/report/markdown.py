"""report.md. Whatever came from a user or a log is escaped, so that it stays text."""

from __future__ import annotations

import re
from pathlib import Path

import jinja2

from runner.judge.verdict import Verdict
from runner.report import costs, coverage, wording
from runner.store.attempt import Evidence
from runner.store.manifest import Manifest

_TRACEBACK_LINES = 40


class _Markup(str):
    """Markdown that we made, which is not escaped again."""


def render(manifest: Manifest, verdict: Verdict, evidence: Evidence) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        finalize=escape,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"fenced": _fenced, "figure": wording.figure}
    facts = {stack.name: survey for stack in manifest.stacks if (survey := evidence.survey(stack.name))}
    template = environment.get_template("report.md.jinja")
    return template.render(
        manifest=manifest, verdict=verdict, facts=facts, wording=wording, coverage=coverage, costs=costs
    )


def escape(value: object) -> str:
    if isinstance(value, _Markup):
        return value
    # An underscore inside a word is no emphasis, and most names here have one.
    return re.sub(r"[\\`*\[\]<|~&$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(value).split()))


def _fenced(text: str) -> _Markup:
    lines = text.strip().splitlines()
    if len(lines) > _TRACEBACK_LINES:
        lines = [*lines[:10], "  ...", *lines[10 - _TRACEBACK_LINES :]]
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return _Markup("\n".join([f"{fence}text", *(line[:500] for line in lines), fence]))

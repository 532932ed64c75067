"""report.md. Whatever came from a user or a log is escaped, so that it stays text."""

from __future__ import annotations

import re
from pathlib import Path

import jinja2

from runner.judge.verdict import Verdict
from runner.report import costs, coverage, rerun_commands, scope, wording
from runner.store.attempt import Evidence
from runner.store.manifest import Manifest

LONGEST = 64_900  # a comment on a pull request, less the note of its format
_MOST_ROWS = (400, 100, 30, 10, 3, 1)  # of each table and list, tried in turn
_IN_FULL = "report.html has the rest."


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
    environment.filters |= {"fenced": fenced, "made": _Markup, "figure": wording.figure}
    facts = {stack.name: stack_facts for stack in manifest.stacks if (stack_facts := evidence.stack_facts(stack.name))}
    template = environment.get_template("report.md.jinja")
    given = {"manifest": manifest, "verdict": verdict, "facts": facts, "in_full": _IN_FULL}
    given |= {"changes": {stack.name: evidence.changes(stack.name) for stack in manifest.stacks}}
    given |= {"wording": wording, "coverage": coverage, "costs": costs, "rerun_commands": rerun_commands}
    given |= {"scope": scope, "evidence": evidence}
    for most in _MOST_ROWS:
        if len((text := template.render(most=most, **given)).encode(errors="replace")) < LONGEST:
            return text
    whole_lines = text.encode(errors="replace")[: LONGEST - 100].decode(errors="ignore").rpartition("\n")[0]
    return f"{whole_lines}\n\n{_IN_FULL}\n"


def escape(value: object) -> str:
    if isinstance(value, _Markup):
        return value
    # An underscore inside a word is no emphasis, and most names here have one.
    text = re.sub(r"[\\`*\[\]<|~&$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(value).split()))
    return re.sub(r"(?<!\w)[@#](?=\w)", r"\g<0>&#8203;", text)  # in a comment, these would notify a user or an issue


def fenced(text: str, abridge: bool = True) -> _Markup:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return _Markup("\n".join([f"{fence}text", wording.abridged(text) if abridge else text, fence]))

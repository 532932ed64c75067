"""Known issues and waivers. They share one form, and are applied to outcomes that were reached without them."""

from __future__ import annotations

import fnmatch
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import yaml
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from pydantic import Field, model_validator

from runner.config import strict_yaml
from runner.config.composer import SHIPPED_CONFIG_DIR
from runner.config.document import Document, read_within_limit
from runner.config.record import Record, validate
from runner.config.sections import ANY_CASE
from runner.errors import UsageError, choose_from
from runner.judge.measures import SIGNALS
from runner.judge.outcomes import CRASH_ON_BOTH
from runner.judge.verdict import BLOCKING, CellVerdict, Explanation, Finding, Shape, UncheckedIssue, Untested
from runner.plan import conditions, options
from runner.protocol.messages import LOG_ENDING
from runner.store.manifest import Stack

Versions = Mapping[str, Mapping[str, str]]  # by "baseline" and "candidate", then by package
UNTESTED = "untested"  # in place of a signal, for a waiver of something that no cell tested
_FACTOR_WITHIN = 0.02


class Symptom(Record):
    """How a fault shows. docs/waivers.md explains each key."""

    signal: Annotated[str, ANY_CASE]
    shape: Annotated[Shape | None, ANY_CASE] = None
    factor: float | str | None = None  # a number, or a name such as 1/grad_accum
    step: int | None = None
    tensor: str | None = None  # text that each of the worst tensors' names holds
    message: str | None = None  # text that the finding's sentence or traceback holds
    also: list[str] = Field(default_factory=list)  # signals that go wrong as a consequence
    names: list[str] = Field(default_factory=list)  # of what is untested; each may have a *

    @model_validator(mode="after")
    def _is_specific(self) -> Symptom:
        if self.signal == UNTESTED or self.names:
            if self.signal != UNTESTED or self.model_dump(exclude_defaults=True).keys() != {"signal", "names"}:
                raise ValueError("write {signal: untested, names: [NAME]}, with the names that the verdict gives.")
            return self
        for signal in (self.signal, *self.also):
            if signal not in SIGNALS:
                raise ValueError(f"'{signal}' is not a signal. {choose_from(signal, [*SIGNALS, UNTESTED])}")
        if (self.signal == "crash" and not self.message) or {"crash", "hang"} & set(self.also):
            raise ValueError("that would cover every crash. Use signal: crash, with a part of its text as message.")
        return self

    def accepts(self, untested: str) -> bool:
        """Whether it names that untested thing."""
        return any(untested == name or fnmatch.fnmatchcase(untested, name) for name in self.names)

    def shows_in(self, finding: Finding) -> bool:
        """Whether a finding has this symptom."""
        if isinstance(self.factor, str):
            same_factor = self.factor in finding.factor_names
        else:
            same_factor = not self.factor or abs((finding.factor or 0) / self.factor - 1) <= _FACTOR_WITHIN
        return (
            finding.signal == self.signal
            and same_factor
            and self.shape in (None, finding.shape)
            and self.step in (None, finding.step)
            and (self.tensor is None or all(self.tensor in name for name in finding.tensors or [""]))
            and (self.message is None or self.message in f"{finding.summary}\n{_without_log(finding.traceback or '')}")
        )


def _without_log(traceback: str) -> str:
    """What a rank printed before it aborted may be about something else."""
    return traceback.partition("\n\n")[2] if traceback.startswith(LOG_ENDING) else traceback


class KnownIssue(Record):
    """One entry of conf/known_issues.yaml, or of a user's waivers file."""

    title: str
    versions: dict[str, str] = Field(default_factory=dict)
    when: dict[str, Any] = Field(default_factory=dict)
    architectures: list[str] = Field(default_factory=list)  # names of transformers' classes; each may have a *
    symptom: Symptom
    link: str | None = None
    fixed_in: str | None = None

    def covers(self, cell: CellVerdict, stack: str, versions: Versions) -> list[Finding]:
        """The findings that show the symptom, and those that follow from them."""
        if not (self.applies_to(versions[stack]) and self.is_about(cell)):
            return []
        of_the_stack = [finding for finding in cell.findings if finding.stack == stack]
        shown = [finding for finding in of_the_stack if self.symptom.shows_in(finding)]
        consequences = [
            finding
            for finding in of_the_stack
            if finding.signal in self.symptom.also
            and any(cause.step <= finding.step and cause.attempt == finding.attempt for cause in shown)
            and (finding.shape != "nan" or any(cause.shape == "nan" for cause in shown))
        ]
        return shown + consequences

    def is_about(self, cell: CellVerdict) -> bool:
        """Whether the cell has the entry's axes and architecture."""
        return self.concerns_the_model_of(cell) and conditions.holds(conditions.parse(self.when, "when"), cell.axes)

    def concerns_the_model_of(self, cell: CellVerdict) -> bool:
        """An entry that names no architecture concerns every model."""
        return any(fnmatch.fnmatchcase(cell.architecture, pattern) for pattern in self.architectures or ["*"])

    def applies_to(self, versions: Mapping[str, str]) -> bool:
        """Whether a stack's versions are all within the entry's ranges."""
        return all(
            canonicalize_name(name) in versions
            and _range(text).contains(versions[canonicalize_name(name)], prereleases=True)
            for name, text in self.versions.items()
        )


def shipped() -> list[KnownIssue]:
    """The known issues that come with the runner."""
    return read(SHIPPED_CONFIG_DIR / "known_issues.yaml")


def read(path: Path) -> list[KnownIssue]:
    """Reads a file of entries. Raises `UsageError`, naming the entry, for one that is not valid."""
    try:
        raw = read_within_limit(path)
        strict_yaml.check_limits(Document(path, raw.decode(json.detect_encoding(raw), errors="replace")))
        # Every scalar stays text until its field says otherwise, so that the version 5.10 is not 5.1.
        loaded = yaml.load(raw, _TextLoader)
    except OSError as error:
        raise UsageError(f"waivers={path} cannot be read ({error.strerror}). Check the path.") from None
    except yaml.YAMLError as error:
        problem = str(error).replace('in "<byte string>", ', "at ")
        raise UsageError(
            f"{path} is not valid YAML. Quote any value that starts with > or holds a colon:\n{problem}"
        ) from None
    if loaded and not isinstance(loaded, list):
        raise UsageError(f"{path} must be a list of entries. Begin each with '- title:'.")
    return [_parse_entry(fields, f"{path}, entry {number}") for number, fields in enumerate(loaded or [], start=1)]


def apply(
    cell: CellVerdict, versions: Versions, issues: Sequence[KnownIssue], waivers: Sequence[KnownIssue]
) -> CellVerdict:
    """Attaches to each finding the entries that cover it. A waiver can then change the outcome."""
    if not cell.findings:
        return cell
    explained: dict[int, list[Explanation]] = {id(finding): [] for finding in cell.findings}
    for entries, waiver in ((waivers, True), (issues, False)):
        for entry in entries:
            explanation = Explanation(title=entry.title, link=entry.link, fixed_in=entry.fixed_in, waiver=waiver)
            for covered in {id(finding) for stack in versions for finding in entry.covers(cell, stack, versions)}:
                explained[covered].append(explanation)
    findings = [finding.model_copy(update={"explanations": explained[id(finding)]}) for finding in cell.findings]
    return cell.model_copy(update={"findings": findings, **_changed_outcome(cell, findings)})


def in_a_new_feature(cell: CellVerdict) -> CellVerdict:
    """For an optional cell that the baseline cannot run. No job uses that yet, so a known fault in it breaks none."""
    blocking = [finding for finding in cell.findings if finding.blocks]
    if cell.outcome != "fail" or not all(finding.explanations for finding in blocking):
        return cell
    reason = (
        f"The baseline cannot run it, and the candidate has a known issue in it: {blocking[0].explanations[0].title}."
    )
    return cell.model_copy(update={"outcome": "skipped", "reason": reason, "findings": []})


def apply_to_untested(gap: Untested, versions: Mapping[str, str], waivers: Sequence[KnownIssue]) -> Untested:
    """Marks something untested as accepted, if a waiver names it."""
    for waiver in waivers:
        if waiver.applies_to(versions) and waiver.symptom.accepts(gap.name):
            return gap.model_copy(update={"waiver": waiver.title})
    return gap


def unchecked_issues(
    issues: Sequence[KnownIssue], baseline: Stack, candidate: Stack, cells: Sequence[CellVerdict]
) -> list[UncheckedIssue]:
    """The issues that the candidate enters, and that none of its cells would have shown."""
    found = []
    for issue in issues:
        if not issue.applies_to(candidate.versions) or issue.applies_to(baseline.versions):
            continue
        if issue.architectures and not any(map(issue.concerns_the_model_of, cells)):
            continue
        condition = conditions.parse(issue.when, "when")
        # A command's cell has only the axes that reach the job.
        needed_axes = {clause.axis for clause in condition if not options.is_option(clause.axis)}
        comparable = [cell for cell in cells if needed_axes <= cell.axes.keys()]
        if not any(cell.outcome != "skipped" and issue.is_about(cell) for cell in comparable):
            explanation = Explanation(title=issue.title, link=issue.link, fixed_in=issue.fixed_in, waiver=False)
            example = conditions.example(condition)
            found.append(UncheckedIssue(candidate=candidate.label, explanation=explanation, cell=example))
    return found


def stale_waivers(
    waivers: Sequence[KnownIssue], cells: Sequence[CellVerdict], candidates: Sequence[Mapping[str, str]]
) -> list[str]:
    """A sentence for each waiver that is no longer needed. One for cells that this run did not judge is not."""
    used = {
        explanation.title
        for cell in cells
        for finding in cell.findings
        if finding.stack == "candidate" or "candidate" not in cell.stacks
        for explanation in finding.explanations
        if explanation.waiver
    }
    judged = [cell for cell in cells if cell.outcome not in ("skipped", "incomplete")]
    sentences = []
    for waiver in (waiver for waiver in waivers if waiver.title not in used and waiver.symptom.signal != UNTESTED):
        if not any(waiver.applies_to(versions) for versions in candidates):
            sentences.append(f"{waiver.title}: its versions do not include the stack being qualified.")
        elif any(map(waiver.is_about, judged)):
            sentences.append(f"{waiver.title}: its symptom no longer shows in the cells that it covers.")
    return sentences


def _changed_outcome(cell: CellVerdict, findings: list[Finding]) -> dict[str, object]:
    def waived(finding: Finding) -> bool:
        return any(explanation.waiver for explanation in finding.explanations)

    if cell.outcome in BLOCKING and all(waived(finding) for finding in findings if finding.blocks):
        return {"outcome": "incomplete", "reason": cell.timing_gap} if cell.timing_gap else {"outcome": "known"}
    if cell.reason == CRASH_ON_BOTH:
        failures = {finding.stack: finding for finding in findings if finding.signature}
        of_candidate = failures["candidate"]
        of_baseline = failures["baseline"]
        if of_candidate.signature == of_baseline.signature and of_candidate.explanations:
            return {"outcome": "preexisting", "reason": ""}
        if waived(of_candidate):
            return {"outcome": "known", "reason": ""}
        if (
            of_candidate.signature != of_baseline.signature and of_baseline.explanations
        ):  # the candidate's crash is a new one
            marked = [finding.model_copy(update={"blocks": finding is of_candidate}) for finding in findings]
            return {"outcome": "fail", "reason": "", "findings": marked}
    return {}


def _parse_entry(fields: Any, where: str) -> KnownIssue:
    symptom = fields.get("symptom") if isinstance(fields, dict) else None
    if isinstance(symptom, dict):
        for key in ("also", "names"):
            if isinstance(symptom.get(key), str):
                symptom[key] = [symptom[key]]
        if isinstance(symptom.get("factor"), str) and symptom["factor"].replace(".", "", 1).isdecimal():
            symptom["factor"] = float(symptom["factor"])
    if isinstance(fields, dict) and isinstance(fields.get("architectures"), str):
        fields["architectures"] = [fields["architectures"]]
    entry = validate(KnownIssue, fields, where)
    conditions.parse(entry.when, f"{where}: when")
    if entry.symptom.signal == UNTESTED and (entry.when or entry.architectures):
        raise UsageError(f"{where}: what is untested has no cell for `when` to match. Leave it out, and use names.")
    for name, text in entry.versions.items():
        try:
            _range(text)
        except InvalidSpecifier:
            raise UsageError(f'{where}: {name}: {text} is not a version range. Write one like ">=1.2,<1.4".') from None
    return entry


def _range(text: str) -> SpecifierSet:
    return SpecifierSet(f"=={text}" if text[:1].isdigit() else text)


class _TextLoader(yaml.BaseLoader):
    """Refuses a key that is given twice, where YAML would keep the last and so could widen a waiver."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.constructor.ConstructorError(None, None, f"{key.value} is given twice", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

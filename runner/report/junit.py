"""junit.xml: a suite for each candidate, and a case for each cell. It is green only where the run is qualified."""

from __future__ import annotations

import re
from xml.etree import ElementTree

from runner.judge.verdict import BLOCKING, CellVerdict, Verdict
from runner.report import rerun_commands, scope, wording
from runner.store.attempt import Evidence
from runner.store.manifest import Manifest, Stack

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_RESULT_TAGS = dict.fromkeys(BLOCKING, "failure") | {"incomplete": "error", "skipped": "skipped"}
_COUNTED_TAGS = {"failures": "failure", "errors": "error", "skipped": "skipped"}  # by the attribute that counts them


def render(manifest: Manifest, verdict: Verdict, evidence: Evidence) -> str:
    """Returns the text of junit.xml."""
    root = ElementTree.Element("testsuites", name="qualification")
    for candidate in manifest.candidates:
        suite = _add(root, "testsuite", name=wording.subject(manifest, candidate), timestamp=manifest.started[:19])
        for cell in wording.cells_of(verdict, candidate):
            _add_cell(suite, cell, candidate, manifest, evidence)
        if verdict.qualifies(candidate.label) is None:
            _add_undecided_errors(suite, verdict, candidate)
        _set_totals(suite)
    _set_totals(root)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _add_cell(
    suite: ElementTree.Element, cell: CellVerdict, candidate: Stack, manifest: Manifest, evidence: Evidence
) -> None:
    seconds = sum(attempt.seconds for attempt in evidence.of(candidate.name, cell.id))
    case = _add(suite, "testcase", classname=candidate.label, name=cell.id, time=f"{seconds:.3f}")
    text = _describe(cell, rerun_commands.for_cell(manifest, candidate, cell.id))
    if cell.outcome in _RESULT_TAGS:
        message = cell.reason
        if not message and cell.lead:
            message = " ".join([*wording.diagnosis(cell), cell.lead.summary])
        _add(case, _RESULT_TAGS[cell.outcome], text, type=cell.outcome, message=message)
    elif cell.outcome != "pass":
        _add(case, "system-out", text)


def _add_undecided_errors(suite: ElementTree.Element, verdict: Verdict, candidate: Stack) -> None:
    """Gives the suite of an undecided candidate at least one error, so that CI does not show it as green."""
    for gap in scope.untested(verdict, candidate):
        case = _add(suite, "testcase", classname=candidate.label, name=f"untested: {gap.name}", time="0")
        _add(case, "error", type="untested", message=gap.reason)
    if suite.find("testcase/error") is None:
        case = _add(suite, "testcase", classname=candidate.label, name="evidence", time="0")
        _add(case, "error", type="incomplete", message="No cell gave evidence.")


def _set_totals(element: ElementTree.Element) -> None:
    cases = element.findall(".//testcase")
    seconds = sum(float(case.attrib["time"]) for case in cases)
    element.set("tests", str(len(cases)))
    element.set("time", f"{seconds:.3f}")
    for attribute, tag in _COUNTED_TAGS.items():
        element.set(attribute, str(len(element.findall(f".//{tag}"))))


def _describe(cell: CellVerdict, rerun_command: str | None) -> str:
    lines = [f"Outcome: {cell.outcome}", cell.reason]
    for finding in cell.findings:
        lines.append(f"{finding.stack}, {finding.signal}, step {finding.step}: {finding.summary}")
    if cell.lead and cell.lead.traceback:
        lines.append(wording.shorten_traceback(cell.lead.traceback))
    if rerun_command:
        lines.append(rerun_command)
    return "\n".join(line for line in lines if line)


def _add(parent: ElementTree.Element, tag: str, text: str = "", **attributes: str) -> ElementTree.Element:
    """Adds a child element. ElementTree escapes markup, but not a log's control codes, which no parser accepts."""
    element = ElementTree.SubElement(parent, tag, {name: _xml_safe(value) for name, value in attributes.items()})
    element.text = _xml_safe(text) or None
    return element


def _xml_safe(text: str) -> str:
    return _NOT_XML.sub("\ufffd", text)

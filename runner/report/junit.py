"""junit.xml: a suite for each candidate, and a case for each cell. It is green only where the run is qualified."""

from __future__ import annotations

import re
from xml.etree import ElementTree

from runner.judge.verdict import BLOCKING, CellVerdict, Verdict
from runner.report import rerun_commands, scope, wording
from runner.store.attempt import Evidence
from runner.store.manifest import Manifest

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_MARKS = dict.fromkeys(BLOCKING, "failure") | {"incomplete": "error", "skipped": "skipped"}
_COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render(manifest: Manifest, verdict: Verdict, evidence: Evidence) -> str:
    root = ElementTree.Element("testsuites", name="qualification")
    for candidate in manifest.candidates:
        cells = wording.cells_of(verdict, candidate)
        suite = _add(root, "testsuite", name=wording.subject(manifest, candidate), timestamp=manifest.started[:19])
        for cell in cells:
            seconds = sum(attempt.seconds for attempt in evidence.of(candidate.name, cell.id))
            case = _add(suite, "testcase", classname=candidate.label, name=cell.id, time=f"{seconds:.3f}")
            told = "\n".join(filter(None, [*_account(cell), rerun_commands.command(manifest, candidate, cell.id)]))
            if mark := _MARKS.get(cell.outcome):
                _add(
                    case, mark, told, type=cell.outcome, message=cell.reason or (cell.lead.summary if cell.lead else "")
                )
            elif cell.outcome != "pass":
                _add(case, "system-out", told)
        undecided = verdict.qualifies(candidate.label) is None
        for gap in scope.untested(verdict, candidate) if undecided else ():
            case = _add(suite, "testcase", classname=candidate.label, name=f"untested: {gap.name}", time="0")
            _add(case, "error", type="untested", message=gap.reason)
        if undecided and suite.find("testcase/error") is None:
            case = _add(suite, "testcase", classname=candidate.label, name="evidence", time="0")
            _add(case, "error", type="incomplete", message="No cell gave evidence.")
    for element in (root, *root):
        element.set("tests", str(len(element.findall(".//testcase"))))
        element.set("time", f"{sum(float(case.attrib['time']) for case in element.iter('testcase')):.3f}")
        for name, mark in _COUNTED.items():
            element.set(name, str(len(element.findall(f".//{mark}"))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _account(cell: CellVerdict) -> list[str]:
    found = [f"{one.stack}, {one.signal}, step {one.step}: {one.summary}" for one in cell.findings]
    traceback = wording.abridged(cell.lead.traceback) if cell.lead and cell.lead.traceback else ""
    return [f"Outcome: {cell.outcome}", cell.reason, *found, traceback]


def _add(parent: ElementTree.Element, tag: str, text: str = "", **attributes: str) -> ElementTree.Element:
    """ElementTree escapes markup, but writes the control codes of a log, which no parser takes."""
    element = ElementTree.SubElement(parent, tag, {name: _legal(value) for name, value in attributes.items()})
    element.text = _legal(text) or None
    return element


def _legal(text: str) -> str:
    return _NOT_XML.sub("\ufffd", text)

"""The verdict as JUnit XML, which CI services show beside the tests."""

import re
from collections import Counter
from typing import NamedTuple
from xml.etree import ElementTree

from robust_cusp.evaluation.records import JudgedRecord, Status
from robust_cusp.report.gates import as_typed

_NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


class _Case(NamedTuple):
    subject: str
    name: str
    status: Status
    message: str


def _cases(record: JudgedRecord, details: str) -> list[_Case]:
    """One for each gate, and one for the self-checks if no gate accounts for the verdict."""
    cases = []
    for gate in record.gates:
        name = as_typed(gate.gate, gate.limit, gate.eps if gate.is_at_one_eps else None)
        cases.append(_Case(gate.model, name, gate.status, gate.message))
    if all(case.status != record.status for case in cases):
        cases.append(_Case(record.kind, "self-checks", record.status, details.partition("\n")[0]))
    return cases


def _unique_names(cases: list[_Case]) -> list[str]:
    """CI services merge tests of one name, and may then hide the one that failed."""
    uses, seen, names = Counter(case.name for case in cases), Counter[str](), []
    for case in cases:
        name = case.name if uses[case.name] == 1 else f"{case.name} ({_NOT_IN_XML.sub('?', case.subject)})"
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return names


def junit_xml(record: JudgedRecord, details: str) -> str:
    """A test fails exactly if the exit status is 1. The tests share the run's time equally."""
    cases = _cases(record, details)
    unmet = [case for case in cases if case.status in ("fail", "inconclusive")]
    failures = len(unmet) if record.blocks_release else 0
    counts = {"tests": len(cases), "failures": failures, "errors": 0, "time": f"{record.seconds:.3f}"}
    totals = {name: str(value) for name, value in counts.items()}
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(
        root, "testsuite", totals, name=f"robust-cusp {record.kind}", skipped=str(len(unmet) - failures)
    )
    for case, name in zip(cases, _unique_names(cases), strict=True):
        seconds = f"{record.seconds / len(cases):.3f}"
        test = ElementTree.SubElement(suite, "testcase", classname=case.subject, name=name, time=seconds)
        if case not in unmet:
            ElementTree.SubElement(test, "system-out").text = f"{case.message}\n{details}"
        elif record.blocks_release:
            ElementTree.SubElement(test, "failure", type=case.status, message=case.message).text = details
        else:
            ElementTree.SubElement(test, "skipped", message=case.message).text = details
    ElementTree.indent(root)
    return _NOT_IN_XML.sub("?", ElementTree.tostring(root, "utf-8", xml_declaration=True).decode()) + "\n"

"""The verdict as JUnit XML, which CI services show beside the tests."""

import re
from xml.etree import ElementTree

from robust_cusp.evaluation.records import GateRecord, Status
from robust_cusp.report.gates import as_typed

_NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def junit_xml(kind: str, verdict: Status, gates: list[GateRecord], details: str) -> str:
    """A test for each gate; with none, one for the self-checks. An inconclusive test is a failed one."""
    cases = [
        (
            gate.model,
            as_typed(gate.gate, gate.limit, gate.eps if gate.is_at_one_eps else None),
            gate.status,
            gate.message,
        )
        for gate in gates
    ] or [(kind, "self-checks", verdict, details.partition("\n")[0])]
    counts = {"tests": str(len(cases)), "failures": str(sum(case[2] != "pass" for case in cases)), "errors": "0"}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name=f"robust-cusp {kind}")
    for model, name, status, message in cases:
        case = ElementTree.SubElement(suite, "testcase", classname=model, name=name)
        if status == "pass":
            ElementTree.SubElement(case, "system-out").text = f"{message}\n{details}"
        else:
            ElementTree.SubElement(case, "failure", type=status, message=message).text = details
    ElementTree.indent(root)
    return _NOT_IN_XML.sub("?", ElementTree.tostring(root, "utf-8", xml_declaration=True).decode()) + "\n"

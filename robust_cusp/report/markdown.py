"""A short summary that can go on a pull request."""

import re

from robust_cusp.report.checks import check_results
from robust_cusp.report.tables import accuracy_table, review_table
from robust_cusp.results import Sweep

_HEADLINES = ("gate", "robustness", "detector", "upper-bound")


def _plain(words: str) -> str:
    """Character references keep users' names from becoming markup, mentions or formulas."""
    return re.sub(r"[\\`*_\[\]<>|$@#&~!\n\r]", lambda found: f"&#{ord(found[0])};", words)


def summary_markdown(sweep: Sweep) -> str:
    gates, findings = sweep.record["gates"], sweep.record["findings"]
    status = "" if not gates else ": passed" if all(gate["passed"] for gate in gates) else ": failed"
    table = review_table(sweep, most=4) if sweep.settings["review"] else accuracy_table(sweep, most=4)
    checks = [result for model in sweep.models for result in check_results(sweep, model)]
    failed = sorted({result.id for result in checks if result.seen})
    lines = [
        f"## Robustness {'review' if sweep.settings['review'] else 'sweep'}{status}",
        "",
        *(f"- {_plain(finding['message'])}" for finding in findings if finding["id"] in _HEADLINES),
        "",
        *(
            "| " + " | ".join(map(_plain, row)) + " |"
            for row in [table.header, ["---"] * len(table.header), *table.rows]
        ),
        "",
        f"Self-checks: {sum(not result.seen for result in checks)} of {len(checks)} passed"
        + (f" (failed and acted on: {', '.join(failed)})" if failed else "")
        + ". The details are in `report.html`.",
    ]
    return "\n".join(lines) + "\n"

"""A short summary that can go on a pull request."""

import re

from robust_cusp.evaluation.results import Sweep
from robust_cusp.report.findings import heading
from robust_cusp.report.tables import accuracy_table, review_table

_HEADLINES = ("gate", "robustness", "methods", "detector", "inputs", "upper-bound")


def _plain(words: str) -> str:
    """Character references keep users' names from becoming markup, mentions or formulas."""
    return re.sub(r"[\\`*_\[\]<>|$@#&~!\n\r]", lambda found: f"&#{ord(found[0])};", words)


def summary_markdown(sweep: Sweep) -> str:
    findings = [finding for finding in sweep.record.findings if finding.id in _HEADLINES or finding.severity != "info"]
    table = review_table(sweep, most=4) if sweep.settings.review else accuracy_table(sweep, most=4)
    checks = [check for one in sweep.trainings for model in one.record.models for check in model.checks]
    cured, uncured = (
        sum(check.cured and bool(check.seen) for check in checks),
        sum(check.in_doubt for check in checks),
    )
    lines = [
        f"## {heading(sweep.record)}",
        "",
        *(f"- {_plain(finding.message)}" for finding in findings),
        "",
        *(
            "| " + " | ".join(map(_plain, row)) + " |"
            for row in [table.header, ["---"] * len(table.header), *table.rows]
        ),
        "",
        f"Self-checks: {len(checks) - cured - uncured} passed, {cured} cured, {uncured} failed. "
        "The details are in `report.html`.",
    ]
    return "\n".join(lines) + "\n"

"""A short summary that can go on a pull request."""

import re

from robust_cusp.report.brief import Brief
from robust_cusp.report.tables import Table


def _plain(words: str) -> str:
    """Character references keep users' names from becoming markup, mentions or formulas."""
    return re.sub(r"[\\`*_\[\]<>|$@#&~!\n\r]", lambda found: f"&#{ord(found[0])};", words)


def _table(table: Table) -> str:
    rows = [table.header, ["---"] * len(table.header), *table.rows]
    return "\n".join("| " + " | ".join(map(_plain, row)) + " |" for row in rows)


def summary_markdown(brief: Brief) -> str:
    overview = brief.overview
    blocks = [
        f"## {overview.heading}",
        _plain(" ".join(overview.sentences)),
        _table(overview.table),
        "\n".join(f"- {_plain(finding.message)}" for finding in brief.findings),
        *(_table(table) for table in brief.tables if table.rows),
        "### What to do next" * bool(overview.steps),
    ]
    for step in overview.steps:
        is_plain = step.command.isprintable() and "<" not in step.command
        blocks += [_plain(step.text), f"    {step.command}".rstrip() if is_plain else _plain(step.command)]
    return "\n\n".join(filter(None, [*blocks, "The details are in `report.html`."])) + "\n"

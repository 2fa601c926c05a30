"""Redrawing a stored run, which needs neither its models nor torch."""

from pathlib import Path

from robust_cusp.evaluation.results import Sweep
from robust_cusp.evaluation.runs import read_run
from robust_cusp.report.findings import conclude
from robust_cusp.report.page import write_report


def redraw(folder: Path) -> Path:
    result = read_run(folder)
    if isinstance(result, Sweep) and result.record.verdict is None:  # migrated from format 1
        conclude(result)
    return write_report(result, folder)

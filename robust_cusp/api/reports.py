"""Redrawing a stored run, which needs neither its models nor torch."""

from pathlib import Path

from robust_cusp.evaluation.records import FORMAT_VERSION
from robust_cusp.evaluation.results import Sweep
from robust_cusp.evaluation.runs import read_run
from robust_cusp.evaluation.suites import Suite
from robust_cusp.report.findings import conclude
from robust_cusp.report.page import write_report
from robust_cusp.report.suite import conclude_suite


def redraw(folder: Path) -> Path:
    """The figures of an earlier release are judged by today's rules."""
    result = read_run(folder)
    if result.record.format_version < FORMAT_VERSION:
        if isinstance(result, Suite):
            for sweep in result.sweeps:
                conclude(sweep)
            conclude_suite(result)
        elif isinstance(result, Sweep):
            conclude(result)
    return write_report(result, folder)

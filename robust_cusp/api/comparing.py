"""Comparing two stored runs, which needs neither their models nor torch."""

import platform
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd

from robust_cusp import __version__
from robust_cusp.config.options import Options
from robust_cusp.errors import InputError
from robust_cusp.evaluation.records import ComparisonRecord
from robust_cusp.evaluation.releases import Pair, pairs_of
from robust_cusp.evaluation.results import Comparison, Sweep
from robust_cusp.evaluation.runs import claimed, read_record, read_run
from robust_cusp.evaluation.suites import Suite
from robust_cusp.evaluation.verdicts import Verdict, worst_status
from robust_cusp.report.comparison import comparison_findings
from robust_cusp.report.gates import gate_record
from robust_cusp.report.page import write_report
from robust_cusp.runtime.storage import digest_of


def run_comparison(old: Path, new: Path, options: Options, command: str) -> tuple[Comparison, Path]:
    began = time.monotonic()
    pairs = pairs_of(_sweep_in(old), _sweep_in(new), options.old_model, options.new_model)
    for pair in pairs:
        pair.require_alike()
    comparison = _compared(pairs, old, new, options, command)
    comparison.record.seconds = time.monotonic() - began
    identity = {side: digest_of(read_record(run))[:16] for side, run in (("OLD", old), ("NEW", new))}
    identity |= {"version": __version__} | options.given("max_drop", "old_model", "new_model")
    with claimed(Path(options.out).expanduser() if options.out else None, "compare", identity) as folder:
        if not folder.finished:
            folder.write_results(comparison)
            write_report(comparison, folder.path)
            folder.finish(comparison.record)
    return comparison, folder.path


def _sweep_in(folder: Path) -> Sweep:
    run = read_run(folder.expanduser())
    if isinstance(run, Suite):
        raise InputError(f"{folder} holds several threats. Compare one at a time, as {folder / run.record.threats[0]}.")
    if not isinstance(run, Sweep):
        raise InputError(f"{folder} holds no sweep. Give a folder that review, attack or harden wrote.")
    if len(run.trainings) > 1:
        raise InputError(f"{folder} holds several seeds, and its own report compares them. Give a run of one seed.")
    return run


def _compared(pairs: list[Pair], old: Path, new: Path, options: Options, command: str) -> Comparison:
    gates = {pair.model: list(pair.gates(options.max_drop)) for pair in pairs}
    leading = {pair.model: pair.leading_eps(gates[pair.model]) for pair in pairs}
    verdicts = [gate.verdict for own in gates.values() for gate in own]
    verdicts += [Verdict.without_gate(doubts) for pair in pairs for doubts in pair.doubts.values()]

    def of_all(table: Callable[[Pair], pd.DataFrame]) -> pd.DataFrame:
        joined = pd.concat({pair.model: table(pair) for pair in pairs}, names=["model"])
        return joined.reset_index(level="model").reset_index(drop=True)

    tables = {
        "difference": of_all(lambda pair: pair.curve.assign(old_model=pair.old_model)),
        "classes": of_all(lambda pair: pair.classes(leading[pair.model])),
        "worse_images": of_all(Pair.worse_images),
    }
    record = ComparisonRecord(
        kind="compare",
        command=command,
        date=f"{datetime.now(UTC):%Y-%m-%d}",
        versions={"robust-cusp": __version__, "python": platform.python_version()},
        device="cpu",
        hardware=platform.machine(),
        processes=1,
        old=str(old),
        new=str(new),
        settings=pairs[0].new.settings,
        data=pairs[0].new.record.data,
        max_drop=options.max_drop,
        verdict=worst_status(verdict.status for verdict in verdicts),
        doubted=[f"{side}: {pair.model}" for pair in pairs for side, doubts in pair.doubts.items() if doubts],
        leading_eps=leading,
        gates=[gate_record(gate) for own in gates.values() for gate in own],
        tables=list(tables),
    )
    record.findings = comparison_findings(pairs, [gate for own in gates.values() for gate in own])
    return Comparison(record, tables)

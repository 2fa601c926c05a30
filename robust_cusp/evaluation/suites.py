"""Reviews of several threats on the same images, and the images that survive them all."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from robust_cusp.evaluation.records import SuiteRecord
from robust_cusp.evaluation.results import Sweep, with_interval
from robust_cusp.evaluation.verdicts import Gate, Verdict, accuracy_doubts, gates_of


def counted_eps(sweep: Sweep) -> float:
    """The size at which a threat counts toward surviving them all: the largest that a gate holds at, or else of all.
    A detector's gate says nothing of that."""
    gates = [gate for gate in gates_of(sweep) if gate.name != "max-undetected"]
    named = [gate.eps for gate in gates if gate.is_at_one_eps]
    return max(named) if named and len(named) == len(gates) else sweep.settings.eps[-1]


def survivors(sweeps: list[Sweep], model: str) -> pd.Series:
    """By image. One of a target's class was not attacked under that threat, and so survives it."""
    outcomes = []
    for sweep in sweeps:
        clean, breaks = sweep.clean[model], sweep.breaks_of(model)
        outcomes += [clean["prediction"] == clean["label"], ~(breaks["breaking_eps"] <= counted_eps(sweep))]
    return pd.concat(outcomes).groupby(level=0).all()


def overall_gates(sweeps: list[Sweep], limit: float | None) -> list[Gate]:
    gates = []
    for model in sweeps[0].models if limit is not None else ():
        left, doubts = survivors(sweeps, model), tuple(check for one in sweeps for check in one.models[model].doubts())
        verdict = Verdict.of(left.mean() >= limit, doubts)
        gates.append(
            Gate("fail-under", model, float(limit or 0), np.nan, False, float(left.mean()), len(left), verdict)
        )
    return gates


@dataclass
class Suite:
    record: SuiteRecord
    sweeps: list[Sweep]

    @cached_property
    def overall(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"model": model, "n": len(left)}
            | with_interval("accuracy", left)
            | {"in_doubt": bool(left.any()) and any(accuracy_doubts(sweep, model) for sweep in self.sweeps)}
            for model in self.sweeps[0].models
            for left in [survivors(self.sweeps, model)]
        )

    def tables(self) -> dict[str, pd.DataFrame]:
        summaries = zip(self.record.threats, (sweep.tables()["summary"] for sweep in self.sweeps), strict=True)
        return {
            "summary": pd.concat([table.assign(threat=name) for name, table in summaries], ignore_index=True),
            "all_threats": self.overall,
        }

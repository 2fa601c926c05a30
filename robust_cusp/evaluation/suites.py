"""Reviews of several threats on the same images, and the images that survive them all."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from robust_cusp.evaluation.records import SuiteRecord
from robust_cusp.evaluation.results import Sweep, with_interval
from robust_cusp.evaluation.sample_size import share_shortage
from robust_cusp.evaluation.verdicts import Gate, Verdict, accuracy_doubts


@dataclass
class Suite:
    record: SuiteRecord
    sweeps: list[Sweep]

    @property
    def counted(self) -> list[tuple[Sweep, float]]:
        """Each threat's review, with the size at which it counts toward surviving them all."""
        return list(zip(self.sweeps, self.record.counted_eps, strict=True))

    @property
    def widest(self) -> Sweep:
        """A threat with a target leaves the images of that class out."""
        return max(self.sweeps, key=lambda sweep: sweep.record.data.images)

    def survivors(self, model: str) -> pd.Series:
        """By image. One of a target's class was not attacked under that threat, and so survives it."""
        outcomes = []
        for sweep, eps in self.counted:
            outcomes += [sweep.right_when_clean(model), ~(sweep.breaks_of(model)["breaking_eps"] <= eps)]
        return pd.concat(outcomes).groupby(level=0).all()

    def overall_gates(self) -> Iterator[Gate]:
        if (limit := self.record.fail_under) is None:
            return
        for model in self.widest.models:
            left = self.survivors(model)
            doubts = tuple(check for sweep in self.sweeps for check in sweep.models[model].doubts())
            distinct = left.to_numpy()[self.widest.distinct_among(left.index)]
            shortage = share_shortage(distinct, limit, self.widest.not_drawn(with_target_class=True))
            verdict = Verdict.of_gate(left.mean() >= limit, doubts, shortage)
            yield Gate("fail-under", model, limit, np.nan, False, float(left.mean()), len(left), verdict)

    @cached_property
    def overall(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"model": model, "n": len(left)}
            | with_interval("accuracy", left, self.widest.distinct_among(left.index))
            | {"in_doubt": bool(left.any()) and any(accuracy_doubts(sweep, model) for sweep in self.sweeps)}
            for model in self.widest.models
            for left in [self.survivors(model)]
        )

    def tables(self) -> dict[str, pd.DataFrame]:
        summaries = zip(self.record.threats, (sweep.tables()["summary"] for sweep in self.sweeps), strict=True)
        return {
            "summary": pd.concat([table.assign(threat=name) for name, table in summaries], ignore_index=True),
            "all_threats": self.overall,
        }

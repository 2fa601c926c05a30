"""A sweep over several trainings of each method. Only this can say anything about the methods themselves."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import pandas as pd

from robust_cusp.attacks.registry import CLEAN, WORST_CASE
from robust_cusp.evaluation.intervals import Measure, lead, mean_share
from robust_cusp.evaluation.results import (
    BOUNDED_DETECTION,
    DETECTION_COLUMNS,
    DETECTION_MEASURES,
    KEYS,
    SUMMARY_COLUMNS,
    Sweep,
)
from robust_cusp.evaluation.verdicts import may_claim_a_lead


class SeedSweep(Sweep):
    """Its samples have a column `seed`. Its models, gallery and probes are those of the first seed."""

    @classmethod
    def of(cls, sweeps: dict[int, Sweep]) -> "SeedSweep":
        first = next(iter(sweeps.values()))
        record = first.record.model_copy()
        record.models_by_seed = {seed: sweep.record.models for seed, sweep in sweeps.items()}
        record.seeds = {"sweep": first.settings.seed, "first training": min(sweeps), "last training": max(sweeps)}
        record.passes = {way: sum(sweep.record.passes[way] for sweep in sweeps.values()) for way in record.passes}
        samples = pd.concat([sweep.samples.assign(seed=seed) for seed, sweep in sweeps.items()], ignore_index=True)
        return cls(record, samples, first.gallery, probes=first.probes)

    @cached_property
    def by_seed(self) -> dict[int, Sweep]:
        return {
            seed: Sweep(
                self.record.model_copy(update={"models": models, "models_by_seed": {}}),
                self.samples[self.samples["seed"] == seed].drop(columns="seed"),
                self.gallery,
            )
            for seed, models in self.record.models_by_seed.items()
        }

    @property
    def trainings(self) -> Sequence[Sweep]:
        return list(self.by_seed.values())

    @cached_property
    def _accuracies(self) -> dict[tuple[Any, ...], list[Measure]]:
        """For the cells that every seed has: the self-checks may have added `worst-case` to some."""
        return {
            cell: [Measure.of(sweep.right[cell]) for sweep in self.trainings]
            for cell in self.trainings[0].right
            if all(cell in sweep.right for sweep in self.trainings)
        }

    @cached_property
    def accuracy(self) -> pd.DataFrame:
        table = []
        for cell, by_seed in self._accuracies.items():
            clean = self._accuracies[cell[0], CLEAN, self.norm, 0.0]
            drops = [before - after for before, after in zip(clean, by_seed, strict=True)]
            key = dict(zip(KEYS, cell, strict=True)) | {"n": by_seed[0].cases}
            table.append(key | self._bounded("accuracy", by_seed) | self._bounded("accuracy_drop", drops))
        return pd.DataFrame(table)

    @cached_property
    def envelope(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"model": model, "eps": eps} | self._bounded("accuracy", [Measure.of(~(sizes <= eps)) for sizes in by_seed])
            for model in self.models
            for by_seed in [[one.breaks_of(model)["breaking_eps"] for one in self.trainings]]
            for eps in self.settings.eps
        )

    @cached_property
    def alarms(self) -> pd.DataFrame:
        """A figure is undefined if it is so for any seed."""
        by_seed, table = [sweep.detection_measures for sweep in self.trainings], []
        for cell in by_seed[0]:
            measures = {name: [own[cell][name] for own in by_seed] for name in by_seed[0][cell]}
            row = dict(zip([*KEYS, "score"], cell, strict=True)) | {"auroc": mean_share(measures["auroc"])[0]}
            row["n_adversarial"] = sum(measure.cases for measure in measures["tpr_at_5fpr"]) / len(by_seed)
            for name in BOUNDED_DETECTION:
                row |= self._bounded(name, measures[name])
            table.append(row)
        return pd.DataFrame(table, columns=self.trainings[0].alarms.columns)

    @cached_property
    def methods(self) -> pd.DataFrame:
        """Each method against the first. One that is ahead where the attacks may not have worked on it gets no lead."""
        reference, table = next(iter(self.models)), []
        for (model, attack, norm, eps), measure, differences in self._differences(reference):
            looks = 1 if attack == CLEAN else len(self.settings.eps)
            found = lead(differences, looks, DETECTION_MEASURES.get(measure, True), self.distinct)
            if (ahead := {"better": model, "worse": reference}.get(found["verdict"])) and eps:
                scores = [self.models[ahead].method_score] * (measure != "accuracy")
                if not all(may_claim_a_lead(sweep, ahead, attack, *scores) for sweep in self.trainings):
                    found["verdict"] = "inconclusive"
            key = {"model": model, "reference": reference, "attack": attack, "norm": norm, "eps": eps}
            score = None if measure == "accuracy" else self.models[model].method_score
            table.append(key | {"score": score, "measure": measure} | found)
        return _beside_the_worst_case(pd.DataFrame(table)) if table else pd.DataFrame()

    def _differences(self, reference: str) -> Iterator[tuple[tuple[Any, ...], str, list[Measure]]]:
        for cell, by_seed in self._accuracies.items():
            if cell[0] != reference and (others := self._accuracies.get((reference, *cell[1:]))):
                yield cell, "accuracy", [own - other for own, other in zip(by_seed, others, strict=True)]
                keys = [(model, *cell[1:], self.models[model].method_score) for model in (cell[0], reference)]
                measures = [sweep.detection_measures for sweep in self.trainings]
                for name in DETECTION_MEASURES if set(keys) <= measures[0].keys() else ():
                    yield cell, name, [own[keys[0]][name] - own[keys[1]][name] for own in measures]

    def _bounded(self, name: str, by_seed: Sequence[Measure]) -> dict[str, float]:
        return dict(zip((name, f"{name}_low", f"{name}_high"), mean_share(by_seed, self.distinct), strict=True))

    def each_seeds(self, name: str) -> pd.DataFrame:
        """One of a sweep's tables, for each seed in turn."""
        tables = {seed: getattr(sweep, name) for seed, sweep in self.by_seed.items()}
        return pd.concat(tables, names=["seed"]).reset_index(level="seed").reset_index(drop=True)

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {
            "summary": self.accuracy[SUMMARY_COLUMNS],
            "summary_by_seed": self.each_seeds("accuracy")[["seed", *SUMMARY_COLUMNS]],
            "detection": self.alarms[DETECTION_COLUMNS],
            "detection_by_seed": self.each_seeds("alarms")[["seed", *DETECTION_COLUMNS]],
            "detection_intervals": self.alarms.drop(columns=["n_adversarial", "auroc"]),
            "breaks": self.each_seeds("breaks"),
            "mistakes": self.each_seeds("mistakes"),
        }
        leads = {"methods": self.methods, "against_softmax": self.against_softmax}
        return tables | {name: table for name, table in leads.items() if len(table)}


def _beside_the_worst_case(methods: pd.DataFrame) -> pd.DataFrame:
    """Every difference in accuracy gets that under `worst-case` at the same epsilon, if it ran."""
    keys = ["model", "norm", "eps", "measure"]
    worst = methods.loc[methods["attack"] == WORST_CASE, [*keys, "difference", "low", "high", "verdict"]]
    return methods.merge(worst, how="left", on=keys, suffixes=("", "_worst_case"))

"""A sweep's outcome. Every table is derived from the one row kept for each model, attack, epsilon and image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from robust_cusp.attacks.registry import ADAPTIVE, CLEAN, OUTSIDERS, TRANSFER, WORST_CASE, stops_at_boundary
from robust_cusp.evaluation.intervals import Measure, lead
from robust_cusp.evaluation.metrics import EVERY_ROW, Rows, auroc, holm, paired_p_value, share
from robust_cusp.evaluation.records import ComparisonRecord, Evidence, ModelRecord, StudyRecord, SweepRecord
from robust_cusp.evaluation.saved_images import ImageFolder
from robust_cusp.evaluation.settings import SweepSettings

KEYS = ["model", "attack", "norm", "eps"]
SUMMARY_COLUMNS = [*KEYS, "n", "accuracy", "accuracy_low", "accuracy_high", "accuracy_drop"]
DETECTION_COLUMNS = [*KEYS, "score", "n_adversarial", "auroc", "tpr_at_5fpr", "undetected_error"]
DETECTION_MEASURES = {"auroc": True, "tpr_at_5fpr": True, "undetected_error": False}
"""Each with whether more is better."""
SOFTMAX = "max-softmax"
BOUNDED_DETECTION = ("tpr_at_5fpr", "undetected_error", "false_alarms")


def with_interval(name: str, hits: Any, distinct: Rows) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), share(np.asarray(hits), distinct), strict=True))


def is_wrong(rows: pd.DataFrame) -> pd.Series:
    """Where the attacker has won. With a target that takes the target, so every accuracy below is then the share of
    images that withstand the attack."""
    return rows["prediction"] == rows["target"] if "target" in rows else rows["prediction"] != rows["label"]


def is_flagged(rows: pd.DataFrame, score: str) -> pd.Series:
    return rows[score] > rows[f"{score}_threshold"]


@dataclass
class Sweep:
    record: SweepRecord
    samples: pd.DataFrame
    gallery: dict[str, np.ndarray]
    evidence: list[Evidence] = field(default_factory=list)
    probes: dict[str, np.ndarray] = field(default_factory=dict)
    """A few images and what each model made of them, by which it can be recognised."""
    images: ImageFolder | None = None

    @property
    def settings(self) -> SweepSettings:
        return self.record.settings

    @cached_property
    def models(self) -> dict[str, ModelRecord]:
        return {model.name: model for model in self.record.models}

    @cached_property
    def clean(self) -> dict[str, pd.DataFrame]:
        rows = self.samples[self.samples["attack"] == "clean"]
        return {name: rows[rows["model"] == name].set_index("index") for name in self.models}

    def distinct_among(self, index: Any) -> Rows:
        """Of the images with these indices, one for each set of exact copies."""
        if not (copies := self.record.data.copies):
            return EVERY_ROW
        return ~pd.Index([copies.get(image, image) for image in index]).duplicated()

    @cached_property
    def distinct(self) -> Rows:
        """The same, of all attacked images."""
        return self.distinct_among(next(iter(self.clean.values())).index.unique())

    def not_drawn(self, with_target_class: bool = False) -> int:
        """How many test images `--samples` left out."""
        available, target_class = self.record.data.available or 0, self.record.models[0].target_class
        left = max(0, available - (self.settings.samples or available))
        return left - target_class.not_drawn if target_class and not with_target_class else left

    def right_when_clean(self, model: str) -> pd.Series:
        """By index, with the images of the target's class."""
        record, clean = self.models[model], self.clean[model]
        right = clean["prediction"] == clean["label"]
        if not (record.target_class and record.target_class.predictions):
            return right
        return pd.concat([right, pd.Series(record.target_class.predictions) == record.target]).sort_index()

    def rows(self, model: str, attack: str, eps: float) -> pd.DataFrame:
        samples = self.samples
        return samples[(samples["model"] == model) & (samples["attack"] == attack) & (samples["eps"] == eps)]

    def _cells(self) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
        for key, rows in self.samples.groupby(KEYS, sort=False, observed=True):
            if key[1] != TRANSFER:  # which has rows only for the images that it broke
                yield dict(zip(KEYS, key, strict=True)), rows

    def _scored_cells(self) -> Iterator[tuple[dict[str, Any], str, pd.DataFrame]]:
        """Those that say something about a score."""
        for key, rows in self._cells():
            if key["attack"] != "clean" and not stops_at_boundary(key["attack"]):
                aimed, model = key["attack"] == ADAPTIVE, self.models[key["model"]]
                for score in model.targets if aimed else model.scores:
                    yield key, score, rows[rows["target_score"] == score] if aimed else rows

    @cached_property
    def right(self) -> dict[tuple[Any, ...], np.ndarray]:
        """Which images are right in each cell: when clean, and in every run of the attack."""
        right = {}
        for key, rows in self._cells():
            clean = self.clean[key["model"]]
            right[tuple(key.values())] = ~(is_wrong(clean).to_numpy() | clean.index.isin(rows["index"][is_wrong(rows)]))
        return right

    @cached_property
    def accuracy(self) -> pd.DataFrame:
        """`summary.csv`, with intervals for the drop as well."""
        return pd.DataFrame(
            dict(zip(KEYS, key, strict=True))
            | {"n": len(right)}
            | with_interval("accuracy", right, self.distinct)
            | with_interval("accuracy_drop", ~is_wrong(self.clean[key[0]]).to_numpy() & ~right, self.distinct)
            for key, right in self.right.items()
        )

    @cached_property
    def alarms(self) -> pd.DataFrame:
        """`detection.csv`, with intervals and the measured false-alarm rate as well."""
        table = [
            key | {"score": score} | self.detection_of(key["model"], attacked, score)
            for key, score, attacked in self._scored_cells()
        ]
        bounds = [f"{name}_{end}" for name in BOUNDED_DETECTION for end in ("low", "high")]
        return pd.DataFrame(table, columns=[*DETECTION_COLUMNS, "false_alarms", *bounds])

    def broken(self, model: str, attacked: pd.DataFrame) -> pd.DataFrame:
        """The attacked rows of images that were right when clean and are wrong now."""
        clean = self.clean[model]
        return attacked[is_wrong(attacked) & attacked["index"].isin(clean.index[~is_wrong(clean)])]

    def undetected(self, model: str, attacked: pd.DataFrame, score: str) -> np.ndarray:
        """The images whose clean or attacked version is wrong and unflagged."""
        clean = self.clean[model]
        slipped = clean.index.isin(attacked["index"][is_wrong(attacked) & ~is_flagged(attacked, score)])
        return slipped | (is_wrong(clean) & ~is_flagged(clean, score)).to_numpy()

    def detection_of(self, model: str, attacked: pd.DataFrame, score: str) -> dict[str, Any]:
        clean, broken = self.clean[model], self.broken(model, attacked)
        return (
            {"n_adversarial": len(broken), "auroc": auroc(broken[score].to_numpy(), clean[score].to_numpy())}
            | with_interval("tpr_at_5fpr", is_flagged(broken, score), self.distinct_among(broken["index"]))
            | with_interval("undetected_error", self.undetected(model, attacked, score), self.distinct)
            | with_interval("false_alarms", is_flagged(clean, score), self.distinct)
        )

    @cached_property
    def detection_measures(self) -> dict[tuple[Any, ...], dict[str, Measure]]:
        """The figures of `alarms`, image by image, for each cell and score."""
        measures = {}
        for key, score, attacked in self._scored_cells():
            clean, broken = self.clean[key["model"]], self.broken(key["model"], attacked)
            is_broken, everyone = clean.index.isin(broken["index"]), np.ones(len(clean), bool)
            measures[*key.values(), score] = {
                "auroc": Measure.auroc(broken[score].to_numpy(), is_broken, clean[score].to_numpy(), everyone),
                "tpr_at_5fpr": Measure.among(is_flagged(broken, score).to_numpy(), is_broken),
                "undetected_error": Measure.of(self.undetected(key["model"], attacked, score)),
                "false_alarms": Measure.of(is_flagged(clean, score)),
            }
        return measures

    @property
    def trainings(self) -> Sequence["Sweep"]:
        """One for each training seed."""
        return [self]

    @cached_property
    def against_softmax(self) -> pd.DataFrame:
        """Each method's score, and each that was attacked, against the same network's largest softmax."""
        if all({record.method_score, *record.targets} == {SOFTMAX} for record in self.record.models):
            return pd.DataFrame()
        by_seed, table = [sweep.detection_measures for sweep in self.trainings], []
        for *cell, score in by_seed[0]:
            record = self.models[cell[0]]
            if score != SOFTMAX and score in (record.method_score, *record.targets) and (*cell, SOFTMAX) in by_seed[0]:
                for measure, more_is_better in DETECTION_MEASURES.items():
                    differences = [own[*cell, score][measure] - own[*cell, SOFTMAX][measure] for own in by_seed]
                    found = lead(differences, len(self.settings.eps), more_is_better, self.distinct)
                    ahead = {"better": score, "worse": SOFTMAX}.get(found["verdict"])
                    if ahead and any(sweep.models[record.name].doubts(ahead) for sweep in self.trainings):
                        found["verdict"] = "inconclusive"
                    table.append(dict(zip(KEYS, cell, strict=True)) | {"score": score, "measure": measure} | found)
        return pd.DataFrame(table)

    @cached_property
    def breaks(self) -> pd.DataFrame:
        """Each image's smallest breaking epsilon over all attacks in the run's norm: 0 if wrong when clean, else NaN
        for a survivor."""
        rows = self.samples[
            is_wrong(self.samples) & self.samples["norm"].isin([self.norm])
            | is_wrong(self.samples) & (self.samples["attack"] == "clean")
        ]
        # The worst-case search goes first among equals: it knows which attack was really needed.
        rows = rows.iloc[np.argsort(rows["attack"].to_numpy() != WORST_CASE, kind="stable")]
        rows = rows.assign(broken_by=rows["broken_by"].astype(object).fillna(rows["attack"].astype(object)))
        first = rows.sort_values("eps", kind="stable").drop_duplicates(["model", "index"])
        everyone = self.samples.loc[self.samples["attack"] == "clean", ["model", "index", "label"]]
        found = first[["model", "index", "eps", "broken_by", "prediction"]].astype({"prediction": "Int64"})
        return everyone.merge(found.rename(columns={"eps": "breaking_eps"}), how="left", on=["model", "index"])

    @property
    def norm(self) -> str:
        return self.settings.norm

    @cached_property
    def envelope(self) -> pd.DataFrame:
        """Accuracy against all attacks in the run's norm together, taken image by image."""
        return pd.DataFrame(
            {"model": model, "eps": eps} | with_interval("accuracy", ~(rows["breaking_eps"] <= eps), self.distinct)
            for model, rows in self.breaks.groupby("model", sort=False, observed=True)
            for eps in self.settings.eps
        )

    @property
    def target(self) -> str | None:
        """The name of the class that the attacks aimed at."""
        record = self.record.models[0]
        return None if record.target is None else record.class_name(record.target)

    def as_shown(self, rows: Any) -> Any:
        """A table or a row of accuracies. With a target, its target rates stand in their place."""
        if self.target is None:
            return rows
        shown = rows.copy()
        for name, other in (("", ""), ("_low", "_high"), ("_high", "_low")):
            shown[f"accuracy{name}"] = 1 - rows[f"accuracy{other}"]
        return shown

    def plain_accuracy(self, model: str) -> dict[str, float]:
        """On all clean images, whatever the attacks aim at."""
        right = self.right_when_clean(model)
        return {"n": len(right)} | with_interval("accuracy", right, self.distinct_among(right.index))

    def _accuracy_beside_a_target(self, model: str, attack: str, eps: float) -> dict[str, float]:
        """A mere by-product under attack, since aiming at a target does not try to lower it."""
        if attack == CLEAN:
            return self.plain_accuracy(model) | {"accuracy_drop": 0.0}
        clean, rows = self.clean[model], self.rows(model, attack, eps)
        was_right = (clean["prediction"] == clean["label"]).to_numpy()
        right = was_right & ~clean.index.isin(rows["index"][rows["prediction"] != rows["label"]])
        drop = {"n": len(right), "accuracy_drop": was_right.mean() - right.mean()}
        return drop | with_interval("accuracy", right, self.distinct)

    def _with_target_rates(self, tables: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
        def rates(table: pd.DataFrame) -> pd.DataFrame:
            return self.as_shown(table).rename(columns=lambda name: name.replace("accuracy", "target_rate"))

        summary = tables["summary"]
        plain = pd.DataFrame(map(self._accuracy_beside_a_target, summary["model"], summary["attack"], summary["eps"]))
        target_rates = rates(summary.drop(columns="accuracy_drop")).filter(like="target_rate")
        tables["summary"] = summary.assign(**plain).join(target_rates)
        if "queries" in tables:
            tables["queries"] = rates(tables["queries"])
        if (comparison := tables.get("comparison")) is not None:
            comparison = comparison.assign(accuracy_difference=0 - comparison["accuracy_difference"])
            tables["comparison"] = comparison.rename(columns={"accuracy_difference": "target_rate_difference"})
        return {name: table for name, table in tables.items() if name != "drop_intervals"}

    def curve(self, model: str) -> pd.DataFrame:
        """One model's `envelope`, by epsilon."""
        return self.envelope[self.envelope["model"] == model].set_index("eps")

    def breaks_of(self, model: str) -> pd.DataFrame:
        """One model's `breaks`, by the image's index."""
        return self.breaks[self.breaks["model"] == model].set_index("index")

    def gallery_of(self, number: int) -> dict[str, dict[str, np.ndarray]]:
        """One model's part of the `gallery`, by attack and then by array."""
        cells: dict[str, dict[str, np.ndarray]] = {}
        for key, array in self.gallery.items():
            owner, attack, part = key.split("/")
            if int(owner) == number:
                cells.setdefault(attack, {})[part] = array
        return cells

    def clean_accuracy(self, model: str) -> pd.Series:
        return self.accuracy[(self.accuracy["model"] == model) & (self.accuracy["attack"] == "clean")].iloc[0]

    def slipped(self, model: str) -> pd.DataFrame:
        """By epsilon, the `alarms` of the attacked score that leaves the most images wrong and unflagged."""
        rows = self.alarms[(self.alarms["model"] == model) & (self.alarms["attack"] == ADAPTIVE)]
        return rows.sort_values(["eps", "undetected_error"]).drop_duplicates("eps", keep="last").set_index("eps")

    def claims_detector(self, model: str) -> bool:
        """Every model has a softmax, which is no claim. A score of its method, or one that the user names, is."""
        record, settings = self.models[model], self.settings
        is_named = bool(settings.scores) or settings.max_undetected is not None
        return bool(record.targets) and (is_named or record.targets != [SOFTMAX])

    @property
    def claims_any_detector(self) -> bool:
        return any(map(self.claims_detector, self.models))

    @cached_property
    def source_files(self) -> pd.Series:
        """Of each image, by its index. Runs before format 4 know only the data's name."""
        rows = next(iter(self.clean.values()))
        files = rows.get("source_file", pd.Series(self.record.data.name, rows.index))
        return files[~files.index.duplicated()]

    @cached_property
    def comparison(self) -> pd.DataFrame:
        """Each model against the first, on the same images. `p_holm` allows for all of that pair's rows."""
        reference, once = next(iter(self.models)), self.distinct
        table = pd.DataFrame(
            [
                (model, reference, *cell, right.mean() - other.mean(), paired_p_value(right[once], other[once]))
                for (model, *cell), right in self.right.items()
                if model != reference and (other := self.right.get((reference, *cell))) is not None
            ],
            columns=["model", "reference", "attack", "norm", "eps", "accuracy_difference", "p"],
        )
        return table.assign(p_holm=table.groupby("model")["p"].transform(lambda p: holm(p.to_numpy())))

    @cached_property
    def mistakes(self) -> pd.DataFrame:
        """How well each score finds the model's own errors on clean images."""
        return pd.DataFrame(
            {"model": model, "score": score, "n_errors": int(wrong.sum())}
            | {"auroc": auroc(rows[score].to_numpy()[wrong], rows[score].to_numpy()[~wrong])}
            for model, rows in self.clean.items()
            for wrong in [(rows["prediction"] != rows["label"]).to_numpy()]
            for score in self.models[model].scores
        )

    @cached_property
    def by_queries(self) -> pd.DataFrame:
        """For each search from outside, its accuracy when it had made so many queries an image, on average."""
        limit, table = self.settings.query_limit, []
        steps = [step * 10**power for power in range(8) for step in (1, 2, 5) if step * 10**power < limit]
        for key, rows in self._cells():
            if key["attack"] in OUTSIDERS or (key["attack"] == WORST_CASE and self.models[key["model"]].queries):
                needed = rows["queries"].fillna(limit).clip(upper=limit).where(is_wrong(rows))
                table += [
                    key | {"queries": step} | with_interval("accuracy", ~(needed <= step), self.distinct)
                    for step in (*steps, limit)
                ]
        return pd.DataFrame(table)

    @property
    def evidence_index(self) -> pd.DataFrame:
        columns = [column.name for column in fields(Evidence) if column.name != "png"]
        table = pd.DataFrame(map(vars, self.evidence), columns=columns)
        return table.assign(
            source_file=table["index"].map(self.source_files),
            label_name=[self.models[row.model].class_name(row.label) for row in self.evidence],
            prediction_name=[self.models[row.model].class_name(row.prediction) for row in self.evidence],
        )

    def tables(self) -> dict[str, pd.DataFrame]:
        """The run folder's CSV files, by name."""
        drops = self.accuracy[[*KEYS, "accuracy_drop", "accuracy_drop_low", "accuracy_drop_high"]]
        tables = {
            "summary": self.accuracy[SUMMARY_COLUMNS],
            "detection": self.alarms[DETECTION_COLUMNS],
            "drop_intervals": drops,
            "detection_intervals": self.alarms.drop(columns=["n_adversarial", "auroc"]),
            "breaks": self.breaks,
            "mistakes": self.mistakes,
        }
        tables |= {"against_softmax": self.against_softmax} if len(self.against_softmax) else {}
        tables |= {"queries": self.by_queries} if len(self.by_queries) else {}
        tables |= {"comparison": self.comparison} if len(self.models) > 1 else {}
        return tables if self.target is None else self._with_target_rates(tables)


@dataclass
class Study:
    """An experiment's outcome."""

    record: StudyRecord
    results: dict[str, pd.DataFrame]
    gallery: dict[str, np.ndarray] = field(default_factory=dict)
    sweeps: list[Sweep] = field(default_factory=list)
    """Those behind the tables. They are not stored, but their failed self-checks become findings."""

    def tables(self) -> dict[str, pd.DataFrame]:
        return self.results


@dataclass
class Comparison:
    """Of two finished sweeps."""

    record: ComparisonRecord
    results: dict[str, pd.DataFrame]
    gallery: dict[str, np.ndarray] = field(default_factory=dict)

    def tables(self) -> dict[str, pd.DataFrame]:
        return self.results

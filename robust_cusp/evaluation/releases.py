"""Two finished sweeps on the same images: what changed from the old to the new."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from robust_cusp.attacks.checks.kinds import Check
from robust_cusp.errors import InputError, unknown_name
from robust_cusp.evaluation.intervals import Measure, lead
from robust_cusp.evaluation.metrics import Rows
from robust_cusp.evaluation.results import Sweep, with_interval
from robust_cusp.evaluation.sample_size import Shortage, drop_shortage
from robust_cusp.evaluation.settings import Limits, each_limit
from robust_cusp.evaluation.verdicts import Gate, Verdict, accuracy_doubts, counted_doubts, held_at
from robust_cusp.runtime.storage import digest_of
from robust_cusp.threats.epsilon import format_eps

_FORMAT_OF_WATCHED_SERVICES = 5


def _breaks(sweep: Sweep, model: str) -> pd.DataFrame:
    """A survivor breaks at infinity."""
    return sweep.breaks_of(model).fillna({"breaking_eps": np.inf})


def _withstands(sweep: Sweep, model: str, eps: float) -> pd.Series:
    """By index. At 0, being right: with a target, an image can be wrong and yet not broken."""
    return _breaks(sweep, model)["breaking_eps"] > eps if eps else sweep.right_when_clean(model)


@dataclass(frozen=True)
class Pair:
    old: Sweep
    old_model: str
    new: Sweep
    model: str

    def require_alike(self) -> None:
        old, new = _conditions(self.old, self.old_model), _conditions(self.new, self.model)
        differences = [f"{name}: {old[name]} in OLD and {new[name]} in NEW" for name in old if old[name] != new[name]]
        records = self.old.models[self.old_model], self.new.models[self.model]
        attacked = {record.data_sha256 for record in records}
        of_target = {record.target_class.sha256 for record in records if record.target_class}
        if not differences and max(len(attacked), len(of_target)) > 1:
            names = (f"{one.record.data.name} with --seed {one.settings.seed}" for one in (self.old, self.new))
            differences = ["the images or their labels: {} in OLD and {} in NEW".format(*names)]
        if differences:
            raise InputError(
                f"The runs cannot be compared, since they differ in {'; '.join(differences)}. Repeat one of them with "
                "the other's data and settings."
            )

    def outcomes(self, eps: float) -> tuple[np.ndarray, np.ndarray, Rows]:
        """Which images the old and the new model keep, and which of them are distinct."""
        was, now = _withstands(self.old, self.old_model, eps), _withstands(self.new, self.model, eps)
        was, now = was.align(now, join="inner")
        knows_copies = self.new if self.new.record.data.copies else self.old
        return was.to_numpy(), now.to_numpy(), knows_copies.distinct_among(now.index)

    @cached_property
    def curve(self) -> pd.DataFrame:
        """Both accuracies and their difference, clean and at each epsilon. The intervals hold for all epsilons
        together."""
        epsilons, rows = [eps for eps in self.new.settings.eps if eps], []
        for eps in (0.0, *epsilons):
            was, now, distinct = self.outcomes(eps)
            rows.append(
                {"eps": eps, "n": len(now)}
                | with_interval("old_accuracy", was, distinct)
                | with_interval("new_accuracy", now, distinct)
                | lead([Measure.of(now) - Measure.of(was)], len(epsilons) if eps else 1, distinct=distinct)
                | {"difference": (int(now.sum()) - int(was.sum())) / len(now)}
                | {"worse": int((was & ~now).sum()), "better": int((now & ~was).sum())}
            )
        return pd.DataFrame(rows)

    @cached_property
    def doubts(self) -> dict[str, tuple[Check, ...]]:
        """For "old" and "new", why that run is inconclusive."""
        return {"old": counted_doubts(self.old, self.old_model), "new": counted_doubts(self.new, self.model)}

    @property
    def limitations(self) -> list[Check]:
        """Why no gate can pass on these runs, though each is conclusive."""
        records, found = (self.old.models[self.old_model], self.new.models[self.model]), []
        if not records[1].has_strong_attack:
            found.append(Check("weak-attacks", "These attacks alone cannot show that a model is robust."))
        if any(record.target is not None and record.target_class is None for record in records):
            seen = "A run of an earlier release left the target's own images out of its clean accuracy."
            found.append(Check("target-class-left-out", seen))
        if records[1].queries and self.new.record.format_version < _FORMAT_OF_WATCHED_SERVICES:
            found.append(
                Check("unwatched-service", "An earlier release did not check that the service still answered.")
            )
        return found

    def gates(self, limits: Limits | None) -> Iterator[Gate]:
        """A plain limit holds on clean images and at each epsilon, except where another limit names it."""
        curve = self.curve.set_index("eps").assign(drop=lambda rows: 0.0 - rows["difference"])
        if len(curve) == 1 and limits is not None:
            raise InputError("A gate needs an attack, and epsilon 0 allows none. Compare runs with an --eps above 0.")
        named = {typed: _in_run(typed, curve.index) for _, typed in each_limit(limits) if typed is not None}
        for limit, typed in each_limit(limits):
            rows = curve.drop(index=list(named.values())) if typed is None else curve.loc[[named[typed]]]
            if len(rows):
                yield self._gate(limit, rows, is_at_one_eps=typed is not None)

    def _gate(self, limit: float, rows: pd.DataFrame, is_at_one_eps: bool) -> Gate:
        # A drop from a figure that may be too high proves nothing.
        proven = rows[rows.index == 0] if accuracy_doubts(self.old, self.old_model) else rows
        is_missed = bool((proven["drop"] > limit).any())
        eps, drop = held_at(proven if is_missed else rows, None, "drop")
        shortages = {at: found for at in rows.index if drop <= limit and (found := self._shortage(limit, at))}
        if shortages:
            eps = max(shortages, key=lambda at: shortages[at].needed or math.inf)
        doubts = (*self.doubts["new"], *self.doubts["old"], *self.limitations)
        verdict = Verdict.of_gate(not is_missed, doubts, shortages.get(eps))
        row = rows.loc[eps]
        return Gate("max-drop", self.model, limit, eps, is_at_one_eps, row["drop"], int(row["n"]), verdict)

    def _shortage(self, limit: float, eps: float) -> Shortage | None:
        was, now, distinct = self.outcomes(eps)
        not_drawn = max(run.not_drawn(with_target_class=eps == 0) for run in (self.old, self.new))
        return drop_shortage(was[distinct], now[distinct], limit, not_drawn)

    def leading_eps(self, gates: list[Gate]) -> float:
        """That of a missed gate; or else where accuracy fell most; or, if it fell nowhere, rose most."""
        if missed := [gate.eps for gate in gates if gate.verdict.status == "fail" and gate.eps]:
            return missed[0]
        changes = self.curve.set_index("eps")["difference"].iloc[min(1, len(self.curve) - 1) :]
        return float(changes.idxmin() if changes.min() < 0 else changes.idxmax())

    def classes(self, eps: float) -> pd.DataFrame:
        old, new = _withstands(self.old, self.old_model, eps), _withstands(self.new, self.model, eps)
        labels = self.new.clean[self.model]["label"]
        right = pd.DataFrame({"old_accuracy": old, "new_accuracy": new}, labels.index)
        table = (groups := right.groupby(labels.to_numpy())).mean()
        table.insert(0, "n", groups.size())
        table.insert(0, "class_name", table.index.map(self.new.models[self.model].class_name))
        table = table.assign(eps=eps, difference=table["new_accuracy"] - table["old_accuracy"])
        return table.sort_values("difference", kind="stable")

    def worse_images(self) -> pd.DataFrame:
        """Those that a smaller change now breaks, the weakest first."""
        old, new, record = _breaks(self.old, self.old_model), _breaks(self.new, self.model), self.new.models[self.model]
        new = new.assign(old_breaking_eps=old["breaking_eps"].to_numpy(), source_file=self.new.source_files)
        worse = new[new["breaking_eps"] < new["old_breaking_eps"]]
        worse = worse.sort_values(["breaking_eps", "old_breaking_eps"], ascending=[True, False], kind="stable")
        columns = {
            "source_file": worse["source_file"],
            "label_name": worse["label"].map(record.class_name),
            "old_breaking_eps": worse["old_breaking_eps"].replace(np.inf, np.nan),
            "new_breaking_eps": worse["breaking_eps"],
            "new_prediction": worse["prediction"].astype(int).map(record.class_name),
        }
        return pd.DataFrame(columns).reset_index()


def pairs_of(old: Sweep, new: Sweep, old_model: str | None, new_model: str | None) -> list[Pair]:
    names = []
    for side, sweep, wanted in (("OLD", old, old_model), ("NEW", new, new_model)):
        if wanted is not None and wanted not in sweep.models:
            raise unknown_name(f"model of {side}", wanted, sweep.models)
        names.append([wanted] if wanted else list(sweep.models))
    if len(names[0]) == len(names[1]) == 1:
        return [Pair(old, names[0][0], new, names[1][0])]
    if set(names[0]) != set(names[1]):
        raise InputError(
            f"OLD has the models {', '.join(names[0])} and NEW has {', '.join(names[1])}. Pick one of each with "
            "--old-model and --new-model."
        )
    return [Pair(old, name, new, name) for name in names[1]]


def _conditions(sweep: Sweep, model: str) -> dict[str, Any]:
    settings, record = sweep.settings, sweep.models[model]
    return {
        "the number of images": sweep.record.data.images,
        "the images' shape": "x".join(map(str, record.image_shape)),
        "the norm": settings.norm,
        "the target": "none" if record.target is None else record.class_name(record.target),
        "the mask": f"{settings.mask.count} pixels, {digest_of(settings.mask.bits)[:8]}" if settings.mask else "none",
        "the epsilons": ", ".join(format_eps(eps, digits=6) for eps in settings.eps if eps),
        "the attacker's access": record.access,
        "the limit on queries": settings.query_limit if record.queries else settings.queries,
        "the number of surrogates": len(record.surrogates),
        "the attacks": ", ".join(sorted(settings.attacks)),
        "the effort": settings.effort,
        "the steps": settings.steps or "the default",
        "the attacks' settings": dict(settings.attack_settings),
    }


def _in_run(eps: float, epsilons: pd.Index) -> float:
    """As typed, or as a table shows it."""
    for known in (known for known in epsilons if np.isclose(known, eps, rtol=1e-9) or float(f"{known:.3g}") == eps):
        return float(known)
    raise InputError(f"The runs have no epsilon {format_eps(eps)}. Give one of {', '.join(map(format_eps, epsilons))}.")

"""Every attack, at every epsilon, on one chunk of one model's images."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from robust_cusp.attacks.adaptive import Adaptive
from robust_cusp.attacks.balls import make_ball
from robust_cusp.attacks.eight_bit import round_breaks
from robust_cusp.attacks.evasion import Alarm, unsquashed
from robust_cusp.attacks.judge import Judge, Judgement
from robust_cusp.attacks.ledger import Ledger
from robust_cusp.attacks.single import SingleAttacks
from robust_cusp.attacks.worst_case import worst_case
from robust_cusp.experiments.evidence import verified_evidence
from robust_cusp.experiments.gallery import gallery_entry, shown_cells, shown_rows
from robust_cusp.experiments.pieces import Piece
from robust_cusp.experiments.planning import Plan
from robust_cusp.progress import Advance
from robust_cusp.scores.catalogue import GUIDES
from robust_cusp.scores.direct import max_softmax
from robust_cusp.settings import EIGHT_BIT
from robust_cusp.storage import derived_seed


class ChunkSweep:
    def __init__(self, plan: Plan, rows: slice, advance: Advance) -> None:
        self.plan, self.settings, self.subject, self.rows = plan, plan.settings, plan.subject, rows
        self.split, self.device = plan.subject.split[rows], plan.subject.classifier.device
        # Not through self: a cycle would keep this chunk's images alive until the next garbage collection.
        self.advance = lambda cost: advance(cost * (rows.stop - rows.start))
        self.labels = torch.from_numpy(self.split.labels).to(self.device)
        self.everyone = torch.arange(len(self.labels), device=self.device)
        self.judge = Judge(self.subject.classifier, self.subject.scores)
        images, predictions = torch.from_numpy(self.split.images()).to(self.device), self._own(self.subject.predictions)
        scores = {name: self._own(values) for name, values in self.subject.clean_scores.items()}
        self.clean = Judgement(images, predictions, predictions != self.labels, scores)
        self.ledger = Ledger(self.clean, self.labels, self.settings.norm, self.settings.eps)
        self.ledgers = {"worst-case": self.ledger}
        if self.settings.review:
            self.ledgers[EIGHT_BIT] = Ledger(self.clean, self.labels, self.settings.norm, self.settings.eps)
        self.rounded_from = self.ledger.level.clone()
        self.frames: list[pd.DataFrame] = []
        self.gallery: dict[str, np.ndarray] = {}
        self.shown = shown_cells(plan.attacks, self.settings.eps) if rows.start == 0 else []

    def run(self) -> Piece:
        plan, settings = self.plan, self.settings
        self._record("clean", 0.0, self.clean)
        if "worst-case" in plan.attacks:
            whole = plan.cost("worst-case") * len(settings.eps)
            generator = self._generator("worst-case")
            worst_case(
                plan.diagnosis,
                self.judge,
                self.ledger,
                settings.effort,
                generator,
                lambda share: self.advance(share * whole),
            )
        self._round_new_breaks()
        singles = SingleAttacks(plan.diagnosis, self.judge, self.clean, self.labels, settings)
        adaptives = [self._adaptive(target) for target in self.subject.targets] if "adaptive" in plan.attacks else []
        for level, eps in enumerate(settings.eps):
            self._attack_at(level, eps, singles, adaptives)
        evidence = self._report_worst_case() if "worst-case" in plan.attacks else []
        counts = dict(singles.counts) | self.subject.classifier.tally.take()
        counts |= {f"flat {adaptive.alarm.name}": adaptive.flat_scores for adaptive in adaptives}
        return Piece(pd.concat(self.frames, ignore_index=True), counts, self.gallery, evidence)

    def _attack_at(self, level: int, eps: float, singles: SingleAttacks, adaptives: list[Adaptive]) -> None:
        seeds: list[Judgement] = []
        for name in self.plan.singles:
            judgement = singles.run(name, eps, self._seed(name, eps))
            if name in self.plan.attacks:
                self._record(name, eps, judgement)
            if self.settings.norm_of(name) == self.settings.norm:
                self.ledger.offer(self.everyone, judgement, name)
                seeds.insert(0 if name == "pgd" else len(seeds), judgement)
            self.advance(self.plan.cost(name))
        for adaptive in adaptives:
            judgement = adaptive.attack(
                make_ball(self.settings.norm, self.clean.images, eps),
                [*seeds, *(ledger.at(level) for ledger in self.ledgers.values())],
            )
            self.ledger.offer(self.everyone, judgement, "adaptive")
            self._record("adaptive", eps, judgement, target_score=adaptive.alarm.name)
            seeds.append(judgement)
            self.advance(self.plan.cost("adaptive"))

    def _round_new_breaks(self) -> None:
        """Also before the adaptive attack, which must know of every image that could end up as evidence."""
        if self.settings.review:
            new = self.ledger.level < self.rounded_from
            eight_bit, generator = self.ledgers[EIGHT_BIT], self._generator(EIGHT_BIT)
            round_breaks(self.plan.diagnosis.exact, self.judge, self.ledger, eight_bit, new, generator)
            self.rounded_from = self.ledger.level.clone()

    def _report_worst_case(self) -> list[dict[str, Any]]:
        """Last, so that it includes whatever the other attacks broke."""
        ledgers, epsilons = self.ledgers, self.settings.eps
        self._round_new_breaks()
        for name, ledger in ledgers.items():
            levels = ledger.level.cpu().numpy()
            breaking = np.where(self.clean.wrong.cpu().numpy(), 0.0, np.array([*epsilons, np.nan])[levels])
            for level, eps in enumerate(epsilons):
                self._record(
                    name,
                    eps,
                    ledger.at(level),
                    breaking_eps=breaking,
                    broken_by=pd.Series(ledger.broken_by).where(levels <= level),
                )
        if EIGHT_BIT not in ledgers:
            return []
        # Each chunk gets its share of the limit.
        before, after = (
            self.settings.evidence * end // len(self.subject.split) for end in (self.rows.start, self.rows.stop)
        )
        return [
            {"index": int(self.split.positions[found["row"]]), "eps": epsilons[found["level"]]}
            | {"label": int(self.split.labels[found["row"]]), "prediction": found["prediction"], "png": found["png"]}
            for found in verified_evidence(self.judge, ledgers[EIGHT_BIT], after - before)
        ]

    def _own(self, values: np.ndarray) -> torch.Tensor:
        """This chunk's part of a value for each of the model's images."""
        return torch.from_numpy(values[self.rows]).to(self.device)

    def _seed(self, *work: Any) -> int:
        return derived_seed(self.settings.seed, self.rows.start, *work)

    def _generator(self, *work: Any) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(self._seed(*work))

    def _adaptive(self, name: str) -> Adaptive:
        subject, has_gradient = self.subject, name not in self.plan.gradient_free_scores
        threshold, floor = self._own(subject.thresholds[name]), self._own(subject.floors[name])
        slope = unsquashed(subject.scores[name]) if has_gradient else max_softmax
        alarm = Alarm(
            name,
            subject.scores[name],
            GUIDES.get(name, slope),
            threshold,
            floor,
            slope,
            partial(self.plan.decoys, name),
        )
        return Adaptive(
            self.plan.diagnosis, self.judge, alarm, self.clean, self.labels, self.settings.effort, self._generator(name)
        )

    def _record(self, attack: str, eps: float, judgement: Judgement, **extra: Any) -> None:
        norm = self.settings.norm_of(attack)
        columns = {
            **{"model": self.subject.name, "attack": attack, "norm": norm, "eps": eps},
            **{
                "index": self.split.positions,
                "label": self.split.labels,
                "prediction": judgement.prediction.cpu().numpy(),
            },
            "perturbation": make_ball(norm, self.clean.images, eps).distance(judgement.images).cpu().numpy(),
            **{"target_score": None, "breaking_eps": np.nan, "broken_by": None, **extra},
            **{name: values.cpu().numpy().copy() for name, values in judgement.scores.items()},
            **{f"{name}_threshold": values[self.rows] for name, values in self.subject.thresholds.items()},
        }
        self.frames.append(pd.DataFrame(columns).astype({"target_score": "string", "broken_by": "string"}))
        if (attack, eps) in self.shown and f"{attack}/images" not in self.gallery:
            rows = shown_rows(self.clean, self.labels)
            self.gallery |= gallery_entry(self.subject, attack, eps, judgement[rows], self.labels[rows])

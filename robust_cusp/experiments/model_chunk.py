"""Every attack, at every epsilon, on one chunk of one model's images."""

from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from robust_cusp.attacks.adaptive import Adaptive
from robust_cusp.attacks.audit import audit
from robust_cusp.attacks.balls import Ball, make_ball, per_image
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
from robust_cusp.settings import EIGHT_BIT, ITERATIVE, TRANSFER
from robust_cusp.storage import derived_seed

# Without the worst-case search, about this many survivors of all chunks together are audited.
_AUDITED = 64


class ModelChunk:
    """Call `search`; then for each epsilon `attack_singly`, `attack_adaptively` and `close`; then `finish`."""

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
        self.singles = SingleAttacks(plan.diagnosis, self.judge, self.clean, self.labels, self.settings)
        self.adaptives = [self._adaptive(target) for target in self.subject.facts["targets"]]
        self.seeds: list[Judgement] = []
        """What the attacks have found at the present epsilon, PGD's first."""
        self.closest = images.clone()
        """For each image, the best try at the largest epsilon that it survived."""
        self.counts: Counter[str] = Counter(right=int((~self.clean.wrong).sum()))
        self.errors: list[dict[str, Any]] = []

    def search(self) -> None:
        plan, settings = self.plan, self.settings
        self._record("clean", 0.0, self.clean)
        if "worst-case" in plan.attacks:
            whole, generator = plan.cost("worst-case") * len(settings.eps), self._generator("worst-case")
            frontier = worst_case(
                plan.diagnosis,
                self.judge,
                self.ledger,
                settings.effort,
                generator,
                lambda share: self.advance(share * whole),
            )
            self.counts["gradient-free-wins"] = int(frontier.beaten.sum())
            self._audit(frontier.point, frontier.level, len(self.labels))
        self._round_new_breaks()

    def attack_singly(self, level: int) -> list[Tensor]:
        """Returns the images to try on other models."""
        eps, found = self.settings.eps[level], {}
        for name in self.plan.singles:
            judgement = self.singles.run(name, eps, self._seed(name, eps))
            if name in self.plan.attacks:
                self._record(name, eps, judgement)
            if self.settings.norm_of(name) == self.settings.norm:
                self.ledger.offer(self.everyone, judgement, name)
                found[name] = judgement
            self.advance(self.plan.cost(name))
        self._keep_errors()
        self.seeds = [found.pop(name) for name in ITERATIVE if name in found] + list(found.values())
        attacked = [seed.images for seed in self.seeds]
        if "worst-case" in self.plan.attacks:
            attacked += [ledger.at(level).images for ledger in self.ledgers.values()]
            # These only just cross this model's boundary; the same change at full size carries further.
            attacked.append(self._ball(level).extreme(self.ledger.at(level).images - self.clean.images))
        elif attacked:
            self.closest = attacked[0].where(per_image(self.ledger.level > level), self.closest)
        return attacked

    def attack_adaptively(self, level: int) -> list[Tensor]:
        for adaptive in self.adaptives:
            known = [*self.seeds, *(ledger.at(level) for ledger in self.ledgers.values())]
            self.seeds.append(adaptive.attack(self._ball(level), known))
            self.ledger.offer(self.everyone, self.seeds[-1], "adaptive")
            self._keep_errors(adaptive.alarm.name)
            self.advance(self.plan.cost("adaptive"))
        return [adaptive.best.images for adaptive in self.adaptives]

    def receive(self, level: int, images: Tensor) -> None:
        """Judge another model's attacked images, wherever this one still stands or still raises an alarm."""
        wanted = [ledger.level > level for ledger in self.ledgers.values()]
        wanted += [~adaptive.unflagged for adaptive in self.adaptives]
        changed = (images != self.clean.images).flatten(1).any(dim=1)
        self.counts["transfer-wins"] += 0
        if len(rows := self.everyone[torch.stack(wanted).any(dim=0) & changed]):
            ball = self._ball(level)[rows]
            judgement = self.judge(images[rows], ball, self.labels[rows])
            self.ledger.offer(rows, judgement, TRANSFER)
            for adaptive in self.adaptives:
                adaptive.keep_quieter(rows, judgement)
            if self.settings.review:
                storable = (ball.snap(judgement.images) == judgement.images).flatten(1).all(dim=1)
                self.ledgers[EIGHT_BIT].offer(rows[storable], judgement[storable], TRANSFER)

    def close(self, level: int) -> None:
        self.seeds = []
        for adaptive in self.adaptives:
            self._record("adaptive", self.settings.eps[level], adaptive.best, target_score=adaptive.alarm.name)

    def finish(self) -> Piece:
        transferred = self.ledger.broken_by == TRANSFER
        if "transfer-wins" in self.counts:
            self.counts["transfer-wins"] = int(transferred.sum())
        evidence = []
        if "worst-case" in self.plan.attacks:
            evidence = self._report_worst_case()
        else:
            self._audit(self.closest, self.ledger.level - 1, -(-_AUDITED * len(self.labels) // len(self.subject.split)))
            levels = self.ledger.level.cpu().numpy()
            for level in np.unique(levels[transferred]):
                self._record(TRANSFER, self.settings.eps[level], self.ledger.best)
                self.frames[-1] = self.frames[-1][transferred & (levels == level)]
        counts = {**self.counts, **self.singles.counts, **self.subject.classifier.tally.take()}
        for adaptive in self.adaptives:
            counts |= {f"{adaptive.alarm.name} {name}": count for name, count in adaptive.counts.items()}
        return Piece(pd.concat(self.frames, ignore_index=True), counts, self.gallery, evidence, self.errors)

    def _audit(self, closest: Tensor, levels: Tensor, most: int) -> None:
        """`levels` holds the largest epsilon that each image survived."""
        survivors = self.everyone[(levels >= 0) & (self.ledger.grid[levels] > 0)]
        if len(rows := survivors[:: max(1, -(-len(survivors) // most))]):
            search, generator = self.plan.diagnosis.exact.scale_free(), self._generator("audit")
            ball = self.ledger.ball(rows, levels[rows])
            self.counts.update(audit(search, ball, self.labels[rows], closest[rows], generator, self.plan.converges))
            self.counts["audited"] = len(rows)
        self._keep_errors()

    def _keep_errors(self, score: str | None = None) -> None:
        self.errors += [{"score": score, "text": text} for text in self.subject.classifier.take_backward_errors()]

    def _ball(self, level: int) -> Ball:
        return make_ball(self.settings.norm, self.clean.images, self.settings.eps[level])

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
        subject, has_gradient = self.subject, name not in self.plan.diagnosis.flat_scores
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
        settings, generator = self.settings, self._generator(name)
        gated = settings.max_undetected is not None
        return Adaptive(
            self.plan.diagnosis, self.judge, alarm, self.clean, self.labels, settings.effort, generator, gated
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

"""Every attack, at every epsilon, on one chunk of one model's images."""

import re
from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from robust_cusp.attacks.adaptive.detector import Detector
from robust_cusp.attacks.adaptive.search import evade
from robust_cusp.attacks.adaptive.stages import FOLLOWING
from robust_cusp.attacks.adaptive.state import Evasion
from robust_cusp.attacks.black_box.scheduler import Goal
from robust_cusp.attacks.breaks import BreakRecord
from robust_cusp.attacks.checks.audit import audit
from robust_cusp.attacks.checks.kinds import is_few
from robust_cusp.attacks.goals import is_reached, true_classes
from robust_cusp.attacks.judge import Judge, Judgement
from robust_cusp.attacks.registry import ADAPTIVE, ATTACKS, CLEAN, EIGHT_BIT, OUTSIDERS, TRANSFER, WORST_CASE
from robust_cusp.attacks.worst_case.eight_bit import round_breaks
from robust_cusp.attacks.worst_case.search import worst_case
from robust_cusp.evaluation.engine.chunk_results import ChunkResult, Notes
from robust_cusp.evaluation.engine.evidence import verified_evidence
from robust_cusp.evaluation.engine.gallery import broken_examples, gallery_entry, shown_cells, shown_rows
from robust_cusp.evaluation.engine.outside import search_from_outside
from robust_cusp.evaluation.engine.planning import Plan
from robust_cusp.evaluation.engine.single_attacks import SingleAttacks
from robust_cusp.evaluation.records import Evidence
from robust_cusp.evaluation.saved_images import ImageFolder, Segment, image_file
from robust_cusp.runtime.progress import Advance
from robust_cusp.runtime.storage import derived_seed
from robust_cusp.threats.region import Region, per_image
from robust_cusp.threats.registry import THREATS, Threat

# Without the worst-case search, about this many survivors of all chunks together are audited.
_AUDITED = 64


class ModelChunk:
    """Call `search`; then for each epsilon `attack_singly`, `attack_adaptively` and `close`; then `finish`."""

    def __init__(self, plan: Plan, threat: Threat, rows: slice, advance: Advance, saved: ImageFolder | None) -> None:
        self.plan, self.settings, self.subject, self.rows = plan, plan.settings, plan.subject, rows
        self.threat, self.saved, self.notes = threat, saved, Notes()
        self.split, self.device = plan.subject.split[rows], plan.subject.model.device
        # Not through self: a cycle would keep this chunk's images alive until the next garbage collection.
        self.advance = lambda cost: advance(cost * (rows.stop - rows.start))
        self.labels = self.subject.goals(self.split)
        self.everyone = torch.arange(len(self.labels), device=self.device)
        self.judge = Judge(self.subject.model, self.subject.scores)
        images, predictions = torch.from_numpy(self.split.images()).to(self.device), self._own(self.subject.predictions)
        scores = {name: self._own(values) for name, values in self.subject.clean_scores.items()}
        self.clean = Judgement(images, predictions, is_reached(predictions, self.labels), scores)
        self.breaks = BreakRecord(self.clean, self.labels, self.threat, self.settings.eps)
        self.break_records = {WORST_CASE: self.breaks}
        if self.settings.review:
            self.break_records[EIGHT_BIT] = BreakRecord(self.clean, self.labels, self.threat, self.settings.eps)
        self.rounded_from = self.breaks.level.clone()
        self.outside: dict[str, Goal] = {}
        """The records that a search from outside filled."""
        self.frames: list[pd.DataFrame] = []
        self.gallery: dict[str, np.ndarray] = {}
        self.shown = shown_cells(plan.attacks, self.settings.eps) if rows.start == 0 else []
        self.singles = SingleAttacks(plan.diagnosis, self.judge, self.clean, self.split, self.settings, self.subject)
        self.adaptives = [self._adaptive(target) for target in self.subject.record.targets]
        self.seeds: list[Judgement] = []
        """What the attacks have found at the present epsilon, PGD's first."""
        self.closest = images.clone()
        """For each image, the best try at the largest epsilon that it survived."""
        self.counts = self.notes.counts
        self.counts["right"] = int((~self.clean.wrong).sum())

    def search(self) -> None:
        plan, settings = self.plan, self.settings
        self._record(CLEAN, 0.0, self.clean)
        if plan.by_queries and WORST_CASE in plan.attacks:
            goals = {name: Goal.of(breaks, name == EIGHT_BIT) for name, breaks in self.break_records.items()}
            self.counts.update(self._from_outside(WORST_CASE, list(goals.values())))
            self.outside = goals if self.subject.model.meter else {}
        elif WORST_CASE in plan.attacks:
            whole, generator = ATTACKS[WORST_CASE].cost, self._generator(WORST_CASE)
            frontier = worst_case(
                plan.diagnosis,
                self.judge,
                self.breaks,
                settings.effort,
                generator,
                lambda share: self.advance(share * whole),
                len(self.split) / len(self.subject.split),
                lambda frontier: self._audit(frontier.point, frontier.level, len(self.labels)),
            )
            self.counts["gradient-free-wins"] = int(frontier.beaten.sum())
            for adaptive in self.adaptives:
                adaptive.suspects = self.everyone[frontier.suspects]
        for name in (name for name in plan.attacks if name in OUTSIDERS):
            self.outside[name] = goal = Goal.of(BreakRecord(self.clean, self.labels, self.threat, settings.eps))
            self._from_outside(name, [goal])
            closer = self.breaks.offer(self.everyone, goal.breaks.best, name)
            self.counts["gradient-free-wins"] += int(closer.sum()) * (WORST_CASE in plan.attacks)
            self._record_curve(name, goal.breaks)
        self._round_new_breaks()

    def _from_outside(self, name: str, goals: list[Goal]) -> Counter[str]:
        generator, whole = self._generator(name), ATTACKS[name].cost
        return search_from_outside(
            self.plan, name, goals, self.rows, generator, lambda share: self.advance(share * whole)
        )

    def attack_singly(self, level: int) -> list[Tensor]:
        """Returns the images to try on other models."""
        eps, found = self.settings.eps[level], []
        for attack in self.plan.singles:
            is_reported = attack.name in self.plan.attacks
            wanted = None if is_reported else self._worth_evading(level)
            if wanted is not None and level not in self.plan.searched_levels:
                wanted &= self.breaks.level > level
            judgement = self.singles.run(attack, eps, self._seed(attack.name, eps), wanted)
            if is_reported:
                self._record(attack.name, eps, judgement)
            if attack.threat_in(self.settings.norm) == self.settings.norm:
                self.breaks.offer(self.everyone, judgement, attack.name)
                found.append((attack, judgement))
            self.advance(self.plan.cost(attack))
        self._keep_errors()
        found.sort(key=lambda pair: (pair[0].name != "pgd", not (pair[0].converges and pair[0].steps)))
        self.seeds = [judgement for _, judgement in found]
        attacked = [seed.images for seed in self.seeds]
        if WORST_CASE in self.plan.attacks:
            attacked += [breaks.at(level).images for breaks in self.break_records.values()]
            # These only just cross this model's boundary; the same change at full size carries further.
            attacked.append(self._region(level).extreme(self.breaks.at(level).images - self.clean.images))
        elif attacked:
            self.closest = attacked[0].where(per_image(self.breaks.level > level), self.closest)
        return attacked

    def attack_adaptively(self, level: int) -> list[Tensor]:
        for adaptive in self.adaptives:
            known = [*self.seeds, *(breaks.at(level) for breaks in self.break_records.values())]
            effort = self.settings.effort if level in self.plan.searched_levels else FOLLOWING
            self.seeds.append(evade(adaptive, self._region(level), known, effort, self._worth_evading(level)))
            self.breaks.offer(self.everyone, self.seeds[-1], ADAPTIVE)
            self._keep_errors(adaptive.detector.name)
            self.advance(ATTACKS[ADAPTIVE].cost)
        return [adaptive.best.images for adaptive in self.adaptives]

    def _worth_evading(self, level: int) -> Tensor:
        """Not the images that `worst-case` could not even make wrong, or those that every score has long let by."""
        wanted = ~torch.stack([adaptive.under_the_floor for adaptive in self.adaptives]).all(dim=0)
        if WORST_CASE in self.plan.attacks and not self.plan.diagnosis.doubted:
            wanted &= (self.breaks.level <= level).index_fill(0, self.adaptives[0].suspects, True)
        return wanted

    def receive(self, level: int, images: Tensor) -> None:
        """Judge another model's attacked images, wherever this one still stands or still raises an alarm."""
        wanted = [breaks.level > level for breaks in self.break_records.values()]
        wanted += [~adaptive.unflagged for adaptive in self.adaptives]
        changed = (images != self.clean.images).flatten(1).any(dim=1)
        self.counts["transfer-wins"] += 0
        rows = self.everyone[torch.stack(wanted).any(dim=0) & changed]
        if meter := self.subject.model.meter:  # within this chunk's share of what is left, bar the evidence
            spare = meter.left * len(self.labels) // (len(self.subject.split) - self.rows.start) - len(self.labels)
            rows = rows[: max(0, spare) // self.subject.model.judged_draws]
        if len(rows):
            region = self._region(level)[rows]
            judgement = self.judge(images[rows], region, self.labels[rows])
            self.breaks.offer(rows, judgement, TRANSFER)
            for adaptive in self.adaptives:
                adaptive.keep_lower_scoring(rows, judgement)
            if self.settings.review:
                storable = (region.snap(judgement.images) == judgement.images).flatten(1).all(dim=1)
                self.break_records[EIGHT_BIT].offer(rows[storable], judgement[storable], TRANSFER)

    def close(self, level: int) -> None:
        self.seeds = []
        for adaptive in self.adaptives:
            self._record(ADAPTIVE, self.settings.eps[level], adaptive.best, target_score=adaptive.detector.name)

    def finish(self) -> ChunkResult:
        transferred = self.breaks.broken_by == TRANSFER
        if "transfer-wins" in self.counts:
            self.counts["transfer-wins"] = int(transferred.sum())
        if WORST_CASE in self.plan.attacks:
            if theirs := [attack.name for attack in self.plan.singles if attack.is_users]:
                self.counts["your-attack-wins"] = sum(name in theirs for name in self.breaks.broken_by)
            self._report_worst_case()
        else:
            self._audit(self.closest, self.breaks.level - 1, -(-_AUDITED * len(self.labels) // len(self.subject.split)))
            levels = self.breaks.level.cpu().numpy()
            for level in np.unique(levels[transferred]):
                self._record(TRANSFER, self.settings.eps[level], self.breaks.best)
                self.frames[-1] = self.frames[-1][transferred & (levels == level)]
        for counts in (self.singles.counts, self.subject.model.tally.take()):
            self.counts.update(counts)
        for adaptive in self.adaptives:
            self.counts.update({f"{adaptive.detector.name} {name}": count for name, count in adaptive.counts.items()})
        # A page holds 8-bit pictures, which no change below one level survives.
        as_files = EIGHT_BIT in self.break_records and self.settings.eps[-1] >= 1 / 255
        shown = self.break_records[EIGHT_BIT] if as_files else self.breaks
        self.gallery |= broken_examples(shown, self.settings.eps, self.split.positions)
        return ChunkResult(pd.concat(self.frames, ignore_index=True), self.gallery, self.notes)

    def _audit(self, closest: Tensor, levels: Tensor, most: int) -> Tensor:
        """`levels` holds the largest epsilon that each image survived. Marks the images that fail a check which few
        fail: where many do, the sweep starts again under doubt."""
        survivors = self.everyone[(levels >= 0) & (self.breaks.grid[levels] > 0)]
        suspects = torch.zeros_like(self.clean.wrong)
        if len(rows := survivors[:: max(1, -(-len(survivors) // most))]) and not self.plan.by_queries:
            view, generator = self.plan.diagnosis.exact.scale_free(), self._generator("audit")
            region = self.breaks.region(rows, levels[rows])
            failures = audit(view, region, self.labels[rows], closest[rows], generator, self.plan.converges)
            for check, failed in failures.items():
                self.counts[check] += int(failed.sum())
                if is_few(int(failed.sum()), len(self.subject.split)):
                    suspects[rows[failed]] = True
            self.counts["audited"] = len(rows)
        self._keep_errors()
        return suspects

    def _keep_errors(self, score: str | None = None) -> None:
        self.notes.errors += [(score, text) for text in self.subject.model.take_backward_errors()]

    def _region(self, level: int) -> Region:
        return self.threat.around(self.clean.images, self.settings.eps[level])

    def _round_new_breaks(self) -> None:
        """Also before the adaptive attack, which must know of every image that could end up as evidence."""
        if self.settings.review and not self.plan.by_queries:
            new = self.breaks.level < self.rounded_from
            eight_bit, generator = self.break_records[EIGHT_BIT], self._generator(EIGHT_BIT)
            round_breaks(self.plan.diagnosis.exact, self.judge, self.breaks, eight_bit, new, generator)
            self.rounded_from = self.breaks.level.clone()

    def _report_worst_case(self) -> None:
        """Last, so that it includes whatever the other attacks broke."""
        break_records, epsilons = self.break_records, self.settings.eps
        self._round_new_breaks()
        for name, breaks in break_records.items():
            self._record_curve(name, breaks)
        if EIGHT_BIT not in break_records:
            return
        # Each chunk gets its share of the limit.
        before, after = (
            self.settings.evidence * end // len(self.subject.split) for end in (self.rows.start, self.rows.stop)
        )
        prefix = f"{self.plan.number}-{re.sub(r'[^A-Za-z0-9_-]+', '_', self.subject.name)[:40]}"
        most, meter = after - before, self.subject.model.meter
        most = min(most, meter.left // self.subject.model.judged_draws) if meter else most
        for row, prediction, png in verified_evidence(self.judge, break_records[EIGHT_BIT], most):
            index, label = int(self.split.positions[row]), int(self.split.labels[row])
            eps = epsilons[int(break_records[EIGHT_BIT].level[row])]
            self.notes.evidence.append(
                Evidence(f"{prefix}-{index}.png", index, eps, label, prediction, self.subject.name, png)
            )

    def _record_curve(self, name: str, breaks: BreakRecord) -> None:
        levels, epsilons = breaks.level.cpu().numpy(), self.settings.eps
        breaking = np.where(self.clean.wrong.cpu().numpy(), 0.0, np.array([*epsilons, np.nan])[levels])
        for level, eps in enumerate(epsilons):
            extra = {"breaking_eps": breaking, "broken_by": pd.Series(breaks.broken_by).where(levels <= level)}
            if name in self.outside:
                extra["queries"] = self.outside[name].found_after[:, level].cpu().numpy()
            self._record(name, eps, breaks.at(level), **extra)

    def _own(self, values: np.ndarray) -> torch.Tensor:
        """This chunk's part of a value for each of the model's images."""
        return torch.from_numpy(values[self.rows]).to(self.device)

    def _seed(self, *work: Any) -> int:
        return derived_seed(self.settings.seed, self.rows.start, *work)

    def _generator(self, *work: Any) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(self._seed(*work))

    def _adaptive(self, name: str) -> Evasion:
        plan, subject = self.plan, self.subject
        levels = self._own(subject.thresholds[name]), self._own(subject.floors[name])
        detector = Detector.of(name, subject.scores[name], *levels, partial(plan.decoys, name), plan.diagnosis)
        gated = self.settings.max_undetected is not None
        return Evasion(plan.diagnosis, self.judge, detector, self.clean, self.labels, self._generator(name), gated)

    def _record(self, attack: str, eps: float, judgement: Judgement, **extra: Any) -> None:
        known = self.plan.known.get(attack)
        norm = known.threat_in(self.settings.norm) if known else self.settings.norm
        columns = {
            **{"model": self.subject.name, "attack": attack, "norm": norm, "eps": eps},
            **{
                "index": self.split.positions,
                "label": self.split.labels,
                "prediction": judgement.prediction.cpu().numpy(),
            },
            "perturbation": (self.threat if norm == self.settings.norm else THREATS[norm])
            .around(self.clean.images, eps)
            .distance(judgement.images)
            .cpu()
            .numpy(),
            **{"target_score": None, "breaking_eps": np.nan, "broken_by": None, **extra},
            **{name: values.cpu().numpy().copy() for name, values in judgement.scores.items()},
            **{f"{name}_threshold": values[self.rows] for name, values in self.subject.thresholds.items()},
        }
        if self.subject.record.target is not None:
            columns["target"] = self.subject.record.target
        self.frames.append(pd.DataFrame(columns).astype({"target_score": "string", "broken_by": "string"}))
        if self.saved and attack != TRANSFER:
            file = image_file(self.plan.number, attack, extra.get("target_score"), eps)
            images = judgement.images.cpu().numpy()
            self.notes.segments.append(Segment.of(file, len(self.subject.split), self.rows.start, images))
            self.saved.write(self.notes.segments[-1], images.tobytes())
        if (attack, eps) in self.shown and f"{attack}/images" not in self.gallery:
            rows = shown_rows(self.clean, labels := true_classes(self.labels))
            self.gallery |= gallery_entry(self.subject, attack, eps, judgement[rows], labels[rows])

"""The attack sweep: check every model, diagnose it, then attack its images a chunk at a time."""

import hashlib
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd
import torch

from robust_cusp.attacks.checks.kinds import Check, settled
from robust_cusp.attacks.registry import ATTACKS, CLEAN, EIGHT_BIT, TRANSFER, WORST_CASE, Attack
from robust_cusp.data.pictures import source_files
from robust_cusp.data.split import Dataset, Split
from robust_cusp.errors import InputError
from robust_cusp.evaluation.engine.behaviour import BOUNDARY, Tryouts, changed_behaviour, take_probes
from robust_cusp.evaluation.engine.chunk_results import ChunkResult
from robust_cusp.evaluation.engine.meters import meters_for
from robust_cusp.evaluation.engine.planning import Plan, plan_for
from robust_cusp.evaluation.engine.sharing import chunk_results
from robust_cusp.evaluation.engine.sweep_checks import sweep_checks
from robust_cusp.evaluation.preparation.subjects import Candidate, Subject, prepare
from robust_cusp.evaluation.records import DataRecord, ModelRecord, SweepRecord
from robust_cusp.evaluation.results import Sweep
from robust_cusp.evaluation.saved_images import KEPT_UNASKED, ImageFolder
from robust_cusp.evaluation.settings import SweepSettings
from robust_cusp.runtime.context import Runtime, pack, unpack
from robust_cusp.runtime.devices import private_randomness, true_float32
from robust_cusp.runtime.provenance import provenance
from robust_cusp.runtime.storage import digest_of

_WAYS = ("forward", "backward")


@dataclass(frozen=True)
class Evaluation:
    candidates: Sequence[Candidate]
    settings: SweepSettings
    runtime: Runtime
    own_attacks: Mapping[str, Attack] = field(default_factory=dict)
    image_folder: Callable[[str], ImageFolder] | None = None
    """Gives a place for the attacked images, from a name for the work."""

    def run(self) -> Sweep:
        settings, runtime = self.settings, self.runtime
        with self._subjects() as subjects:
            known = {**ATTACKS, **self.own_attacks}
            plans = [plan_for(number, subject, settings, known) for number, subject in enumerate(subjects)]
            probes = runtime.group.from_main(partial(self._probes, plans))
            models, results, saved = self._swept(plans, hashlib.sha256(probes).hexdigest())

        dataset = self.candidates[0].dataset
        record = SweepRecord(
            kind="review" if settings.review else "attack",
            settings=settings,
            seeds={"sweep": settings.seed} | {one.name: one.training.recipe.seed for one in models if one.training},
            **provenance(runtime.device, runtime.group.size),
            data=data_record(dataset, subjects[0].split).model_copy(update={"copies": subjects[0].copies}),
            models=models,
            passes={way: sum(model.counts[way] for model in models) for way in _WAYS},
        )
        samples = pd.concat(map(_in_order, plans, (result.samples for result in results)), ignore_index=True)
        used = dataset.test.stratified(settings.samples, settings.seed)
        files = pd.Series(source_files(used, dataset.name), used.positions, "string")
        samples["source_file"] = samples["index"].map(files).where(samples["attack"] == CLEAN)
        gallery = {f"{n}/{key}": array for n, result in enumerate(results) for key, array in result.gallery.items()}
        evidence = [row for result in results for row in result.notes.evidence]
        return Sweep(record, samples, gallery, evidence, unpack(probes), saved)

    def changed_since(self, sweep: Sweep) -> str | None:
        """Why a finished run may not be that of these models, scores and attacks; None if it is."""
        for number, loaded in enumerate(one.loaded for one in self.candidates):
            if loaded.fingerprint is None and f"{number}/{BOUNDARY}" not in sweep.probes:
                return f"{loaded.name} has no weights to recognise it by"
        with self._subjects() as subjects:
            change = changed_behaviour(subjects, sweep.probes, self._tryouts)
        return (
            change and f"{change} changed since then, so a model, score or attack is no longer the same, or is random"
        )

    @property
    def _tryouts(self) -> Tryouts:
        return Tryouts(list(self.own_attacks.values()), self.settings)

    @contextmanager
    def _subjects(self) -> Iterator[list[Subject]]:
        settings, device = self.settings, self.runtime.device
        meters = meters_for(self.candidates, settings, self.runtime)
        with true_float32(device), torch.inference_mode(False), ExitStack() as loans:
            with private_randomness(settings.seed, device):
                subjects = [
                    prepare(one, settings, self.runtime, meter, loans)
                    for one, meter in zip(self.candidates, meters, strict=True)
                ]
            for name in set(settings.scores) - {"all"} - {name for subject in subjects for name in subject.scores}:
                raise InputError(
                    f"None of these models has the score {name}. CUSP and Dirichlet scores need such a model, and "
                    "scores fitted on features need one of ours with the data that it was trained on."
                )
            if not all(np.array_equal(one.split.positions, subjects[0].split.positions) for one in subjects):
                raise InputError(f"--target {settings.target} is another class for each model. Give its name.")
            yield subjects

    def _probes(self, plans: list[Plan]) -> bytes:
        """An interrupted run's, if all still behaves so. Chunks are filed under them, so others start afresh."""
        stored = self.runtime.journal.load("probes")
        if stored is None or changed_behaviour([plan.subject for plan in plans], unpack(stored), self._tryouts):
            self.runtime.journal.store("probes", stored := pack(take_probes(plans, self._tryouts)))
        return stored

    def _swept(self, plans: list[Plan], probes: str) -> tuple[list[ModelRecord], list[ChunkResult], ImageFolder | None]:
        """Where the sweep casts a doubt that the probe did not, it starts again with the stronger search."""
        passes = [Counter[str]() for _ in plans]
        while True:
            spent = [plan.subject.model.tally.take() for plan in plans]
            work = digest_of([probes, [plan.diagnosis.strategy for plan in plans]])[:12]
            results = chunk_results(plans, work, self.runtime, saved := self._room_for_images(plans, work))
            for total, *parts in zip(passes, spent, (result.notes.counts for result in results), strict=True):
                total.update({way: sum(part[way] for part in parts) for way in _WAYS})
            checks = [list(sweep_checks(plan, result)) for plan, result in zip(plans, results, strict=True)]
            before, plans = plans, [plan.escalated(found) for plan, found in zip(plans, checks, strict=True)]
            if all(map(operator.is_, plans, before)):
                return list(map(_completed, plans, results, checks, passes)), results, saved

    def _room_for_images(self, plans: list[Plan], work: str) -> ImageFolder | None:
        if self.image_folder is None:
            return None
        folder, size = self.image_folder(work), sum(plan.image_bytes for plan in plans)
        room = self.runtime.group.from_main(folder.room)
        if not self.settings.save_images:
            return folder if size <= min(KEPT_UNASKED, room / 2) else None
        if size > room:
            raise InputError(
                f"--save-images needs {size / 2**30:,.2f} GiB, and {folder.path} has room for {room / 2**30:,.2f}. "
                "Use fewer --samples, epsilons or attacks, or another --out."
            )
        return folder


def data_record(dataset: Dataset, used: Split) -> DataRecord:
    return DataRecord(
        name=dataset.name,
        sha256=used.fingerprint,
        images=len(used),
        available=len(dataset.test),
        notes=list(dataset.notes),
        is_sample=dataset.is_sample,
    )


def _completed(plan: Plan, result: ChunkResult, checks: list[Check], passes: Counter[str]) -> ModelRecord:
    record = plan.subject.record.model_copy()
    record.attacks, record.search_precision = list(plan.attacks), plan.diagnosis.precision
    record.checks = settled([*record.checks, *plan.diagnosis.checks, *checks])
    record.counts, record.evidence = {**result.notes.counts, **passes}, len(result.notes.evidence)
    if meter := plan.subject.model.meter:
        record.queries = meter.sent
    return record


def _in_order(plan: Plan, samples: pd.DataFrame) -> pd.DataFrame:
    attacks = list(dict.fromkeys([CLEAN, *plan.attacks, WORST_CASE, EIGHT_BIT, TRANSFER]))
    return samples.iloc[np.lexsort((samples["eps"], samples["attack"].map(attacks.index)))]

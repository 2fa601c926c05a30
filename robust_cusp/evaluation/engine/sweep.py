"""The attack sweep: check every model, diagnose it, then attack its images a chunk at a time."""

import hashlib
import operator
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import count, pairwise
from typing import Any

import numpy as np
import pandas as pd
import torch

from robust_cusp.attacks.checks.kinds import Check, settled
from robust_cusp.attacks.libraries import LibraryAttack
from robust_cusp.errors import InputError
from robust_cusp.evaluation.engine.behaviour import changed_behaviour, take_probes
from robust_cusp.evaluation.engine.chunk import ChunkSweep
from robust_cusp.evaluation.engine.chunk_results import ChunkResult, Journal, NoJournal, pack, unpack
from robust_cusp.evaluation.engine.planning import Plan, plan_for
from robust_cusp.evaluation.engine.sweep_checks import sweep_checks
from robust_cusp.evaluation.preparation.subjects import Candidate, Subject, prepare
from robust_cusp.evaluation.results import Sweep
from robust_cusp.evaluation.settings import EIGHT_BIT, TRANSFER, SweepSettings, is_library
from robust_cusp.runtime.devices import private_randomness, return_freed_memory, true_float32
from robust_cusp.runtime.processes import SOLO, ProcessGroup
from robust_cusp.runtime.progress import Progress, silent
from robust_cusp.runtime.provenance import provenance
from robust_cusp.runtime.storage import derived_seed, digest_of

# Images and values in a chunk: the work that a killed run loses, and the memory that a run needs.
_CHUNK_LIMITS = {"cpu": (500, 4_000_000), "mps": (1000, 8_000_000), "cuda": (5000, 64_000_000)}
_WAYS = ("forward", "backward")


@dataclass(frozen=True)
class Runtime:
    """Where and how a run is carried out."""

    device: torch.device
    batch_size: int | None = None
    group: ProcessGroup = SOLO
    progress: Progress = silent
    journal: Journal = field(default_factory=NoJournal)


def check_libraries(settings: SweepSettings) -> None:
    """Fail on a missing library or an unknown setting now, not after training."""
    for name in filter(is_library, settings.attacks):
        LibraryAttack(name, settings.steps_of(name), settings.attack_settings.get(name, {}))


def run_sweep(candidates: Sequence[Candidate], settings: SweepSettings, runtime: Runtime) -> Sweep:
    with _prepared(candidates, settings, runtime) as subjects:
        plans = []
        for subject in subjects:
            with private_randomness(settings.seed, runtime.device):
                plans.append(plan_for(subject, settings))
        probes = runtime.group.from_main(partial(_probes, plans, runtime.journal))
        swept = _swept(plans, hashlib.sha256(probes).hexdigest(), runtime)

    dataset = candidates[0].dataset
    record = {
        "kind": "review" if settings.review else "attack",
        "settings": asdict(settings),
        "seeds": {"sweep": settings.seed}
        | {
            subject.name: subject.facts["training"]["recipe"]["seed"]
            for subject in subjects
            if subject.facts["training"]
        },
        **provenance(runtime.device, runtime.group.size),
        "data": {"name": dataset.name, "sha256": subjects[0].facts["data_sha256"], "images": len(subjects[0].split)}
        | {"available": len(dataset.test), "notes": list(dataset.notes), "is_sample": dataset.is_sample},
        "models": [facts for facts, _ in swept],
        "passes": {way: sum(facts["counts"][way] for facts, _ in swept) for way in _WAYS},
    }
    gallery = {
        f"{number}/{key}": array for number, (_, result) in enumerate(swept) for key, array in result.gallery.items()
    }
    evidence = [row for _, result in swept for row in result.evidence]
    return Sweep(
        record, pd.concat([result.samples for _, result in swept], ignore_index=True), gallery, evidence, unpack(probes)
    )


def changed_since(
    sweep: Sweep, candidates: Sequence[Candidate], settings: SweepSettings, runtime: Runtime
) -> str | None:
    """What these models or their scores now do otherwise than in a finished run, if anything."""
    with _prepared(candidates, settings, runtime) as subjects:
        return changed_behaviour(subjects, sweep.probes)


@contextmanager
def _prepared(candidates: Sequence[Candidate], settings: SweepSettings, runtime: Runtime) -> Iterator[list[Subject]]:
    with true_float32(runtime.device), torch.inference_mode(False), ExitStack() as loans:
        with private_randomness(settings.seed, runtime.device):
            subjects = [
                prepare(candidate, settings, runtime.device, runtime.batch_size, loans) for candidate in candidates
            ]
        for name in set(settings.scores) - {"all"} - {name for subject in subjects for name in subject.scores}:
            raise InputError(
                f"None of these models has the score {name}. CUSP and Dirichlet scores need such a model, and scores "
                "fitted on features need one of ours with the data that it was trained on."
            )
        yield subjects


def _probes(plans: list[Plan], journal: Journal) -> bytes:
    """An interrupted run's, if the models still behave so. Pieces are filed under them, so others start afresh."""
    stored = journal.load("probes")
    if stored is None or changed_behaviour([plan.subject for plan in plans], unpack(stored)):
        journal.store("probes", stored := pack(take_probes(plans)))
    return stored


def _swept(plans: list[Plan], behaviour: str, runtime: Runtime) -> list[tuple[dict[str, Any], ChunkResult]]:
    """Where the sweep casts a doubt that the probe did not, it starts again with the stronger search."""
    passes = [Counter[str]() for _ in plans]
    while True:
        spent = [plan.subject.model.tally.take() for plan in plans]
        results = _chunk_results(plans, behaviour, runtime)
        for total, *parts in zip(passes, spent, (result.counts for result in results), strict=True):
            total.update({way: sum(part[way] for part in parts) for way in _WAYS})
        checks = [list(sweep_checks(plan, result)) for plan, result in zip(plans, results, strict=True)]
        before, plans = plans, [plan.escalated(found) for plan, found in zip(plans, checks, strict=True)]
        if all(map(operator.is_, plans, before)):
            return [_reported(*parts) for parts in zip(count(), plans, results, checks, passes, strict=False)]


def _reported(
    number: int, plan: Plan, result: ChunkResult, checks: list[Check], passes: Counter[str]
) -> tuple[dict[str, Any], ChunkResult]:
    subject, attacks = plan.subject, ["clean", *plan.attacks, EIGHT_BIT, TRANSFER]
    samples = result.samples.iloc[np.lexsort((result.samples["eps"], result.samples["attack"].map(attacks.index)))]
    prefix = f"{number}-{re.sub(r'[^A-Za-z0-9_-]+', '_', subject.name)[:40]}"
    evidence = [row | {"model": subject.name, "file": f"{prefix}-{row['index']}.png"} for row in result.evidence]
    facts = subject.facts | {
        "attacks": list(plan.attacks),
        "search_precision": plan.diagnosis.precision,
        "checks": [asdict(check) for check in settled([*subject.checks, *plan.diagnosis.checks, *checks])],
        "counts": result.counts | passes,
        "evidence": len(evidence),
    }
    return facts, replace(result, samples=samples, evidence=evidence)


def _chunk_results(plans: list[Plan], behaviour: str, runtime: Runtime) -> list[ChunkResult]:
    """One for each model. Each process takes one chunk in a round, and the leader stores the round's pieces before
    the next."""
    group, subjects = runtime.group, [plan.subject for plan in plans]
    largest = max((subject.split for subject in subjects), key=lambda split: np.prod(split.shape))
    images, values = _CHUNK_LIMITS.get(runtime.device.type, _CHUNK_LIMITS["cpu"])
    sizes = [len(part) for part in largest.chunks(images, values // len(plans), group.size)]
    work = digest_of([behaviour, [plan.diagnosis.doubted for plan in plans]])[:12]
    chunks = {f"{work}-{start}-{stop}": slice(start, stop) for start, stop in pairwise(np.cumsum([0, *sizes]).tolist())}
    done = group.from_main(lambda: {key: content for key in chunks if (content := runtime.journal.load(key))})
    waiting = [key for key in chunks if key not in done]
    mine = sum(chunks[key].stop - chunks[key].start for key in waiting[group.rank :: group.size])
    names = ", ".join(subject.name for subject in subjects) if len(plans) <= 3 else f"{len(plans)} models"
    advance = runtime.progress(f"Attacking {names}", mine * sum(plan.cost_per_image for plan in plans))
    for first in range(0, len(waiting), group.size):
        finished = {}
        for key in waiting[first + group.rank : first + group.rank + 1]:
            with private_randomness(derived_seed(plans[0].settings.seed, chunks[key].start), runtime.device):
                results = ChunkSweep(plans, chunks[key], advance).run()
            finished[key] = pack(
                {str(n): np.frombuffer(result.to_bytes(), np.uint8) for n, result in enumerate(results)}
            )
            return_freed_memory()
        for share in group.gather(finished):
            done |= share
            for key, content in share.items() if group.is_main else ():
                runtime.journal.store(key, content)
    by_chunk = ([ChunkResult.from_bytes(content.tobytes()) for content in unpack(done[key]).values()] for key in chunks)
    return [ChunkResult.joined(results) for results in zip(*by_chunk, strict=True)]

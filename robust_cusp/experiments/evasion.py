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

from robust_cusp.attacks.libraries import LibraryAttack
from robust_cusp.errors import InputError
from robust_cusp.evaluation.checks import Check, settled
from robust_cusp.experiments.behaviour import changed_behaviour, take_probes
from robust_cusp.experiments.chunk import ChunkSweep
from robust_cusp.experiments.pieces import Journal, NoJournal, Piece, pack, unpack
from robust_cusp.experiments.planning import Plan, plan_for
from robust_cusp.experiments.subjects import Candidate, Subject, prepare
from robust_cusp.experiments.sweep_checks import sweep_checks
from robust_cusp.hardware import private_randomness, return_freed_memory, true_float32
from robust_cusp.progress import Progress, silent
from robust_cusp.provenance import provenance
from robust_cusp.results import Sweep
from robust_cusp.settings import EIGHT_BIT, TRANSFER, SweepSettings, is_library
from robust_cusp.storage import derived_seed, digest_of
from robust_cusp.team import SOLO, Team

# Images and values in a chunk: the work that a killed run loses, and the memory that a run needs.
_CHUNK_LIMITS = {"cpu": (500, 4_000_000), "mps": (1000, 8_000_000), "cuda": (5000, 64_000_000)}
_WAYS = ("forward", "backward")


@dataclass(frozen=True)
class Workplace:
    """Where and how a run is carried out."""

    device: torch.device
    batch_size: int | None = None
    team: Team = SOLO
    progress: Progress = silent
    journal: Journal = field(default_factory=NoJournal)


def check_libraries(settings: SweepSettings) -> None:
    """Fail on a missing library or an unknown setting now, not after training."""
    for name in filter(is_library, settings.attacks):
        LibraryAttack(name, settings.steps_of(name), settings.attack_settings.get(name, {}))


def run_sweep(candidates: Sequence[Candidate], settings: SweepSettings, place: Workplace) -> Sweep:
    with _prepared(candidates, settings, place) as subjects:
        plans = []
        for subject in subjects:
            with private_randomness(settings.seed, place.device):
                plans.append(plan_for(subject, settings))
        probes = place.team.from_leader(partial(_probes, plans, place.journal))
        swept = _swept(plans, hashlib.sha256(probes).hexdigest(), place)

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
        **provenance(place.device, place.team.size),
        "data": {"name": dataset.name, "sha256": subjects[0].facts["data_sha256"], "images": len(subjects[0].split)}
        | {"available": len(dataset.test), "notes": list(dataset.notes), "is_sample": dataset.is_sample},
        "models": [facts for facts, _ in swept],
        "passes": {way: sum(facts["counts"][way] for facts, _ in swept) for way in _WAYS},
    }
    gallery = {
        f"{number}/{key}": array for number, (_, piece) in enumerate(swept) for key, array in piece.gallery.items()
    }
    evidence = [row for _, piece in swept for row in piece.evidence]
    return Sweep(
        record, pd.concat([piece.samples for _, piece in swept], ignore_index=True), gallery, evidence, unpack(probes)
    )


def changed_since(
    sweep: Sweep, candidates: Sequence[Candidate], settings: SweepSettings, place: Workplace
) -> str | None:
    """What these models or their scores now do otherwise than in a finished run, if anything."""
    with _prepared(candidates, settings, place) as subjects:
        return changed_behaviour(subjects, sweep.probes)


@contextmanager
def _prepared(candidates: Sequence[Candidate], settings: SweepSettings, place: Workplace) -> Iterator[list[Subject]]:
    with true_float32(place.device), torch.inference_mode(False), ExitStack() as loans:
        with private_randomness(settings.seed, place.device):
            subjects = [prepare(candidate, settings, place.device, place.batch_size, loans) for candidate in candidates]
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


def _swept(plans: list[Plan], behaviour: str, place: Workplace) -> list[tuple[dict[str, Any], Piece]]:
    """Where the sweep casts a doubt that the probe did not, it starts again with the stronger search."""
    passes = [Counter[str]() for _ in plans]
    while True:
        spent = [plan.subject.classifier.tally.take() for plan in plans]
        pieces = _pieces(plans, behaviour, place)
        for total, *parts in zip(passes, spent, (piece.counts for piece in pieces), strict=True):
            total.update({way: sum(part[way] for part in parts) for way in _WAYS})
        checks = [list(sweep_checks(plan, piece)) for plan, piece in zip(plans, pieces, strict=True)]
        before, plans = plans, [plan.escalated(found) for plan, found in zip(plans, checks, strict=True)]
        if all(map(operator.is_, plans, before)):
            return [_reported(*parts) for parts in zip(count(), plans, pieces, checks, passes, strict=False)]


def _reported(
    number: int, plan: Plan, piece: Piece, checks: list[Check], passes: Counter[str]
) -> tuple[dict[str, Any], Piece]:
    subject, attacks = plan.subject, ["clean", *plan.attacks, EIGHT_BIT, TRANSFER]
    samples = piece.samples.iloc[np.lexsort((piece.samples["eps"], piece.samples["attack"].map(attacks.index)))]
    prefix = f"{number}-{re.sub(r'[^A-Za-z0-9_-]+', '_', subject.name)[:40]}"
    evidence = [row | {"model": subject.name, "file": f"{prefix}-{row['index']}.png"} for row in piece.evidence]
    facts = subject.facts | {
        "attacks": list(plan.attacks),
        "search_precision": plan.diagnosis.precision,
        "checks": [asdict(check) for check in settled([*subject.checks, *plan.diagnosis.checks, *checks])],
        "counts": piece.counts | passes,
        "evidence": len(evidence),
    }
    return facts, replace(piece, samples=samples, evidence=evidence)


def _pieces(plans: list[Plan], behaviour: str, place: Workplace) -> list[Piece]:
    """One for each model. Each process takes one chunk in a round, and the leader stores the round's pieces before
    the next."""
    team, subjects = place.team, [plan.subject for plan in plans]
    largest = max((subject.split for subject in subjects), key=lambda split: np.prod(split.shape))
    images, values = _CHUNK_LIMITS.get(place.device.type, _CHUNK_LIMITS["cpu"])
    sizes = [len(part) for part in largest.chunks(images, values // len(plans), team.size)]
    work = digest_of([behaviour, [plan.diagnosis.doubted for plan in plans]])[:12]
    chunks = {f"{work}-{start}-{stop}": slice(start, stop) for start, stop in pairwise(np.cumsum([0, *sizes]).tolist())}
    done = team.from_leader(lambda: {key: content for key in chunks if (content := place.journal.load(key))})
    waiting = [key for key in chunks if key not in done]
    mine = sum(chunks[key].stop - chunks[key].start for key in waiting[team.rank :: team.size])
    names = ", ".join(subject.name for subject in subjects) if len(plans) <= 3 else f"{len(plans)} models"
    advance = place.progress(f"Attacking {names}", mine * sum(plan.cost_per_image for plan in plans))
    for first in range(0, len(waiting), team.size):
        finished = {}
        for key in waiting[first + team.rank : first + team.rank + 1]:
            with private_randomness(derived_seed(plans[0].settings.seed, chunks[key].start), place.device):
                pieces = ChunkSweep(plans, chunks[key], advance).run()
            finished[key] = pack({str(n): np.frombuffer(piece.to_bytes(), np.uint8) for n, piece in enumerate(pieces)})
            return_freed_memory()
        for share in team.gather(finished):
            done |= share
            for key, content in share.items() if team.leads else ():
                place.journal.store(key, content)
    by_chunk = ([Piece.from_bytes(content.tobytes()) for content in unpack(done[key]).values()] for key in chunks)
    return [Piece.joined(pieces) for pieces in zip(*by_chunk, strict=True)]

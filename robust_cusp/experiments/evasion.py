"""The attack sweep: check every model, diagnose it, then attack its images a chunk at a time."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import torch

from robust_cusp.attacks.libraries import LibraryAttack
from robust_cusp.errors import InputError
from robust_cusp.experiments.chunk import ChunkSweep
from robust_cusp.experiments.pieces import Journal, NoJournal, Piece
from robust_cusp.experiments.planning import Plan, acting_on, plan_for, sweep_doubts
from robust_cusp.experiments.subjects import Candidate, Subject, prepare
from robust_cusp.hardware import private_randomness, return_freed_memory, true_float32
from robust_cusp.progress import Progress, silent
from robust_cusp.provenance import provenance
from robust_cusp.results import Sweep
from robust_cusp.settings import EIGHT_BIT, SweepSettings, is_library
from robust_cusp.storage import derived_seed, digest_of
from robust_cusp.team import SOLO, Team

# Images and values in a chunk: the work that a killed run loses, and the memory that a run needs.
_CHUNK_LIMITS = {"cpu": (500, 4_000_000), "mps": (1000, 8_000_000), "cuda": (5000, 64_000_000)}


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
    with true_float32(place.device), torch.inference_mode(False):
        with private_randomness(settings.seed, place.device):
            subjects = [prepare(candidate, settings, place.device, place.batch_size) for candidate in candidates]
        for name in set(settings.scores) - {"all"} - {name for subject in subjects for name in subject.scores}:
            raise InputError(
                f"None of these models has the score {name}. CUSP and Dirichlet scores need such a model, and scores "
                "fitted on features need one of ours with the data that it was trained on."
            )
        swept = [_sweep_model(number, subject, settings, place) for number, subject in enumerate(subjects)]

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
        "passes": {way: sum(facts["counts"][way] for facts, _ in swept) for way in ("forward", "backward")},
    }
    gallery = {
        f"{number}/{key}": array for number, (_, piece) in enumerate(swept) for key, array in piece.gallery.items()
    }
    evidence = [row for _, piece in swept for row in piece.evidence]
    return Sweep(record, pd.concat([piece.samples for _, piece in swept], ignore_index=True), gallery, evidence)


def _sweep_model(
    number: int, subject: Subject, settings: SweepSettings, place: Workplace
) -> tuple[dict[str, Any], Piece]:
    with private_randomness(settings.seed, place.device):
        plan = plan_for(subject, settings)
    counts = Counter(subject.classifier.tally.take())
    pieces = _pieces(number, plan, place)
    doubts = sweep_doubts(pieces)
    if doubts and "worst-case" not in plan.attacks:  # the probe missed it, so start again with the stronger search
        counts.update({way: sum(piece.counts[way] for piece in pieces) for way in ("forward", "backward")})
        plan = acting_on(replace(plan.diagnosis, failed=doubts | plan.diagnosis.failed), plan)
        pieces = _pieces(number, plan, place)
    for piece in pieces:
        counts.update(piece.counts)

    attacks = ["clean", *plan.attacks, EIGHT_BIT]
    samples = pd.concat([piece.samples for piece in pieces], ignore_index=True)
    samples = samples.iloc[np.lexsort((samples["eps"], samples["attack"].map(attacks.index)))]
    prefix = f"{number}-{re.sub(r'[^A-Za-z0-9_-]+', '_', subject.name)[:40]}"
    evidence = [
        row | {"model": subject.name, "file": f"{prefix}-{row['index']}.png"}
        for piece in pieces
        for row in piece.evidence
    ]
    facts = subject.facts | {
        "attacks": list(plan.attacks),
        "search_precision": plan.diagnosis.precision,
        "checks": {check: (doubts | plan.diagnosis.failed).get(check) for check in plan.diagnosis.ran},
        "flat_scores": [
            name for name in subject.targets if name in plan.gradient_free_scores or counts[f"flat {name}"]
        ],
        "counts": dict(counts),
        "evidence": len(evidence),
    }
    return facts, Piece(samples, dict(counts), pieces[0].gallery, evidence)


def _pieces(number: int, plan: Plan, place: Workplace) -> list[Piece]:
    """Each process takes one chunk in a round, and the leader stores the round's pieces before the next."""
    team, split = place.team, plan.subject.split
    sizes = [len(part) for part in split.chunks(*_CHUNK_LIMITS.get(place.device.type, _CHUNK_LIMITS["cpu"]), team.size)]
    work = digest_of([plan.subject.facts["weights_sha256"], plan.attacks])[:12]
    chunks = {
        f"{number}-{work}-{start}-{stop}": slice(start, stop)
        for start, stop in pairwise(np.cumsum([0, *sizes]).tolist())
    }
    done = team.from_leader(lambda: {key: content for key in chunks if (content := place.journal.load(key))})
    waiting = [key for key in chunks if key not in done]
    mine = sum(chunks[key].stop - chunks[key].start for key in waiting[team.rank :: team.size])
    advance = place.progress(f"Attacking {plan.subject.name}", mine * plan.cost_per_image)
    for first in range(0, len(waiting), team.size):
        finished = {}
        for key in waiting[first + team.rank : first + team.rank + 1]:
            with private_randomness(derived_seed(plan.settings.seed, chunks[key].start), place.device):
                finished[key] = ChunkSweep(plan, chunks[key], advance).run().to_bytes()
            return_freed_memory()
        for share in team.gather(finished):
            done |= share
            for key, content in share.items() if team.leads else ():
                place.journal.store(key, content)
    return [Piece.from_bytes(done[key]) for key in chunks]

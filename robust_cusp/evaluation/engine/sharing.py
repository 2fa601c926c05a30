"""Sharing a sweep's chunks out among the processes, and keeping each as it is finished."""

import math
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch

from robust_cusp.evaluation.engine.chunk import sweep_chunk
from robust_cusp.evaluation.engine.chunk_results import ChunkResult, results_from_bytes, results_to_bytes
from robust_cusp.evaluation.engine.planning import Plan
from robust_cusp.evaluation.saved_images import ImageFolder
from robust_cusp.runtime.context import Journal, Runtime
from robust_cusp.runtime.processes import ProcessGroup
from robust_cusp.threats.registry import DEFAULT_THREAT

# Images and values in a chunk: the work that a killed run loses, and the memory that a run needs.
_CHUNK_LIMITS = {"cpu": (500, 4_000_000), "mps": (1000, 8_000_000), "cuda": (5000, 64_000_000)}
# About 18 float32 copies of a chunk are alive, and they may take a tenth of a GPU.
_GPU_BYTES_PER_VALUE = 18 * 4 * 10


def chunk_results(plans: list[Plan], work: str, runtime: Runtime, saved: ImageFolder | None) -> list[ChunkResult]:
    """One for each model, over all its chunks. Each process takes one chunk in a round, and the main one stores the
    round's results, under the name of the `work`, before the next."""
    group = runtime.group
    plans = [replace(plan, rivals=len(plans) - 1) for plan in plans]
    chunks = {f"{work}-{rows.start}-{rows.stop}": rows for rows in group.from_main(partial(_chunks, plans, runtime))}
    done = group.from_main(lambda: {key: found for key in chunks if (found := _stored(key, runtime.journal, saved))})
    waiting = [key for key in chunks if key not in done]
    mine = sum(chunks[key].stop - chunks[key].start for key in waiting[group.rank :: group.size])
    names = ", ".join(plan.subject.name for plan in plans) if len(plans) <= 3 else f"{len(plans)} models"
    under = "" if (norm := plans[0].settings.norm) == DEFAULT_THREAT else f" under {norm}"
    advance = runtime.progress(f"Attacking {names}{under}", mine * sum(plan.cost_per_image for plan in plans))
    for first in range(0, len(waiting), group.size):
        own = saved if group.is_main or not saved else ImageFolder.temporary()
        keys = waiting[first + group.rank : first + group.rank + 1]
        finished = {key: results_to_bytes(sweep_chunk(plans, chunks[key], advance, own)) for key in keys}
        for rank, share in enumerate(group.gather(finished)):
            for key, content in share.items():
                done[key] = results_from_bytes(content)
                if own and rank:
                    _send_images(done[key], own, rank, group)
                if group.is_main:
                    runtime.journal.store(key, content)
    return [ChunkResult.joined(results) for results in zip(*(done[key] for key in chunks), strict=True)]


def _chunks(plans: list[Plan], runtime: Runtime) -> list[slice]:
    largest = max((plan.subject.split for plan in plans), key=lambda split: math.prod(split.shape))
    images, values = _CHUNK_LIMITS.get(runtime.device.type, _CHUNK_LIMITS["cpu"])
    if runtime.device.type == "cuda":
        values = min(values, torch.cuda.get_device_properties(runtime.device).total_memory // _GPU_BYTES_PER_VALUE)
    sizes = [len(part) for part in largest.chunks(images, values // len(plans), runtime.group.size)]
    return [slice(*ends) for ends in pairwise(np.cumsum([0, *sizes]).tolist())]


def _stored(key: str, journal: Journal, saved: ImageFolder | None) -> list[ChunkResult]:
    """Empty unless the chunk was finished, and its images are still whole."""
    results = results_from_bytes(content) if (content := journal.load(key)) else []
    segments = (segment for result in results for segment in result.notes.segments)
    return results if not saved or all(map(saved.read, segments)) else []


def _send_images(results: list[ChunkResult], own: ImageFolder, sender: int, group: ProcessGroup) -> None:
    """To the main process, a file at a time, since machines need not share a disk."""
    for segment in (segment for result in results for segment in result.notes.segments):
        content = group.gather(own.read(segment) if group.rank == sender else None)[sender]
        if content is None:
            raise OSError(f"Process {sender} lost its attacked images")
        if group.is_main:
            own.write(segment, content)

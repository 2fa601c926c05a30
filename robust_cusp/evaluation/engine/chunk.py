"""One chunk of images through every model, an epsilon at a time, so that each meets the others' attacked images."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise, permutations

from torch import Tensor

from robust_cusp.errors import InputError
from robust_cusp.evaluation.engine.chunk_results import ChunkResult
from robust_cusp.evaluation.engine.model_chunk import ModelChunk
from robust_cusp.evaluation.engine.planning import Plan
from robust_cusp.evaluation.saved_images import ImageFolder
from robust_cusp.runtime.devices import is_out_of_memory, private_randomness
from robust_cusp.runtime.progress import Advance
from robust_cusp.runtime.storage import derived_seed


def sweep_chunk(plans: Sequence[Plan], rows: slice, advance: Advance, saved: ImageFolder | None) -> list[ChunkResult]:
    """One result for each model. Many copies of a chunk are alive at once, which no smaller batch shrinks, so a chunk
    that runs out of memory is done in halves."""
    models = [plan.subject.model for plan in plans]
    batch_sizes = [model.batch.size for model in models]
    seed = derived_seed(plans[0].settings.seed, rows.start)
    try:
        with private_randomness(seed, models[0].device), ExitStack() as logs:
            for meter in (model.meter for model in models if model.meter):
                logs.enter_context(meter.logging(f"{rows.start}-{rows.stop}"))
            return ChunkSweep(plans, rows, advance, saved).run()
    except (RuntimeError, InputError) as error:
        if rows.stop - rows.start == 1 or not is_out_of_memory(error.__cause__ or error):
            raise
    for model, size in zip(models, batch_sizes, strict=True):
        model.batch.size = size
    ends = (rows.start, (rows.start + rows.stop) // 2, rows.stop)
    halves = [sweep_chunk(plans, slice(*half), advance, saved) for half in pairwise(ends)]
    return [ChunkResult.joined(pair) for pair in zip(*halves, strict=True)]


class ChunkSweep:
    def __init__(self, plans: Sequence[Plan], rows: slice, advance: Advance, saved: ImageFolder | None) -> None:
        threat = plans[0].subject.threat(plans[0].settings.norm)
        self.models = [ModelChunk(plan, threat, rows, advance, saved) for plan in plans]
        self.levels = range(len(plans[0].settings.eps))

    def run(self) -> list[ChunkResult]:
        for model in self.models:
            model.search()
        for level in self.levels:
            self._exchange(level, {model: model.attack_singly(level) for model in self.models})
            self._exchange(level, {model: model.attack_adaptively(level) for model in self.models})
            for model in self.models:
                model.close(level)
        return [model.finish() for model in self.models]

    def _exchange(self, level: int, attacked: dict[ModelChunk, list[Tensor]]) -> None:
        for source, target in permutations(self.models, 2):
            if source.clean.images.shape == target.clean.images.shape:
                for images in attacked[source]:
                    # It is the change that carries over, should the two be preprocessed differently.
                    target.receive(level, images + (target.clean.images - source.clean.images))

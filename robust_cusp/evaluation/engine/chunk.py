"""One chunk of images through every model, an epsilon at a time, so that each meets the others' attacked images."""

from collections.abc import Sequence
from itertools import permutations

from torch import Tensor

from robust_cusp.evaluation.engine.chunk_results import ChunkResult
from robust_cusp.evaluation.engine.model_chunk import ModelChunk
from robust_cusp.evaluation.engine.planning import Plan
from robust_cusp.runtime.progress import Advance


class ChunkSweep:
    def __init__(self, plans: Sequence[Plan], rows: slice, advance: Advance) -> None:
        self.models = [ModelChunk(plan, rows, advance) for plan in plans]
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

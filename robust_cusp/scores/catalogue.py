"""Scores by name, fitted where they need it."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from robust_cusp.data.split import Split
from robust_cusp.models.model import Model
from robust_cusp.models.networks.network import Network
from robust_cusp.models.output import Output, Score
from robust_cusp.scores import direct, features, learned, probing

FITTED_ON = 10_000
"""The most training images whose features a score keeps."""
GUIDES: dict[str, Score] = {
    **dict.fromkeys(["entropy", "functional"], direct.max_softmax),
    **dict.fromkeys(["cusp-mse", "cusp-cnn"], direct.cusp_bce),
}
"""For scores that flatten out, one that falls with them and does not."""


def outputs_of(model: Model, split: Split) -> Output:
    """One output for a whole split, without the images."""
    batches = [
        batch
        for part in split.chunks()
        for batch in model.judged(torch.from_numpy(part.images()).to(model.device), vars)
    ]
    joined = {
        name: torch.cat([batch[name] for batch in batches])
        for name in ("logits", "features", "surrogate", "confidence", "evidence")
        if batches[0][name] is not None
    }
    return Output(**joined, patterns=batches[0]["patterns"])


@dataclass
class Catalogue:
    """What one model can be scored with. Fitting only ever sees `train` and `held_out`, never the attacked images."""

    model: Model
    sample: Output
    train: Split | None = None
    held_out: Split | None = None
    seed: int = 0

    @cached_property
    def _training(self) -> tuple[Tensor, Tensor]:
        assert self.train is not None
        subset = self.train.stratified(FITTED_ON, self.seed)
        fitted = outputs_of(self.model, subset).features
        assert fitted is not None
        return fitted, torch.from_numpy(subset.labels).to(fitted.device)

    def get(self, name: str) -> Score | None:
        """None if this model lacks what the score needs."""
        plain = direct.direct_scores(self.sample) | {
            "functional": direct.functional_margin,
            "random": probing.random_score,
        }
        module = self.model.module
        if name in plain:
            return plain[name]
        if name == "odin":
            return probing.odin(self.model)
        if name == "geometrical" and isinstance(module, Network):
            return features.geometrical(getattr(module.head, "classifier", module.head).get_parameter("weight"))
        if name == "cusp-cnn" and self.held_out and self.sample.surrogate is not None:
            labels = torch.from_numpy(self.held_out.labels).to(self.model.device)
            return learned.cusp_cnn(outputs_of(self.model, self.held_out), labels, self.seed)
        fitters = {
            "distance": lambda: features.nearest_distance(self._training[0]),
            "trust": lambda: features.trust(*self._training),
            "covariance": lambda: features.covariance(self._training[0]),
            "pca": lambda: features.pca(self._training[0]),
            "certificates": lambda: features.certificates(self._training[0]),
            "distillation": lambda: features.distillation(self._training[0], self.seed),
        }
        return fitters[name]() if name in fitters and self.train and self.sample.features is not None else None

"""A score with its alarm threshold, as the adaptive attack sees it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from robust_cusp.attacks.checks.diagnosis import Diagnosis
from robust_cusp.models.output import Output, Score
from robust_cusp.models.squashing import SquashRecorder
from robust_cusp.scores.catalogue import GUIDES
from robust_cusp.scores.direct import max_softmax

FLOOR_QUANTILE = 0.05
Decoys = Callable[[], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Detector:
    name: str
    score: Score
    guide: Score
    """Falls with the score, but has a usable gradient where the score flattens out or has none."""
    threshold: Tensor
    """For each image. A score above it raises the alarm."""
    floor: Tensor
    """For each image, a score lower than most clean images have. Stopping at the threshold instead would leave the
    attacked images ranked above the clean ones, and flatter the AUROC."""
    slope: Score
    """Ranks images as the score does, without a final sigmoid; the guide, if the score has no gradient at all."""
    decoys: Decoys
    """Clean images of many classes that raise no alarm, and their predictions."""

    @classmethod
    def of(
        cls, name: str, score: Score, threshold: Tensor, floor: Tensor, decoys: Decoys, diagnosis: Diagnosis
    ) -> "Detector":
        score = diagnosis.scores.get(name, score)
        slope = max_softmax if name in diagnosis.flat_scores else unsquashed(score)
        return cls(name, score, GUIDES.get(name, slope), threshold, floor, slope, decoys)

    def __getitem__(self, rows: Tensor) -> "Detector":
        return replace(self, threshold=self.threshold[rows], floor=self.floor[rows])


def unsquashed(score: Score) -> Score:
    """A detector that ends in a sigmoid is flat exactly where it is surest. What goes into the sigmoid is not."""

    def call(output: Output) -> Tensor:
        with SquashRecorder() as recorder:
            values = score(output)
        before = recorder.input_of(values)
        return values if before is None else before

    return call

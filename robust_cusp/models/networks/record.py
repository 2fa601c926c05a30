"""What a saved model remembers of its training."""

from pydantic import BaseModel

from robust_cusp.data.preprocessing import Preprocessing
from robust_cusp.models.networks.recipe import Recipe


class TrainingRecord(BaseModel):
    recipe: Recipe
    pool_sha256: str
    """Of the images from which its training, validation and perhaps test images were drawn."""
    test_from_pool: bool
    preprocessing: Preprocessing
    images: int
    validation_accuracy: float
    validation_recall: dict[str, float]
    batch_parts: int = 1
    confidence_errors: int | None = None

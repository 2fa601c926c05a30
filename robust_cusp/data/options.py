"""What a user can say about their data, for where the files leave it open."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DataOptions:
    classes: tuple[str, ...] = ()
    """The model's outputs, in order."""
    layout: str | None = None
    split: str | None = None
    label_column: str | None = None
    bit_depth: int | None = None
    encoding: str = "utf-8-sig"
    with_training: bool = True
    """False spares reading a training part that nothing will use."""

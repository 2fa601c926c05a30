"""Which pixels an attacker may change, as a run's record holds it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Mask:
    source: str
    height: int
    width: int
    bits: str
    """One for each pixel, row by row, in hexadecimal."""

    @property
    def count(self) -> int:
        return int(self.bits, 16).bit_count()

    def __str__(self) -> str:
        return f"the {self.count:,} white pixels of {self.height * self.width:,} in {self.source}"

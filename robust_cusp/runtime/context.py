"""Where and how a run is carried out."""

from dataclasses import dataclass, field
from typing import Protocol

import torch

from robust_cusp.runtime.processes import SOLO, ProcessGroup
from robust_cusp.runtime.progress import Progress, silent


class Journal(Protocol):
    """Keeps finished work, should the run be killed."""

    def load(self, key: str) -> bytes | None: ...

    def store(self, key: str, content: bytes) -> None: ...


class NoJournal:
    def load(self, key: str) -> bytes | None:
        return None

    def store(self, key: str, content: bytes) -> None:
        """Nothing is kept."""


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    batch_size: int | None = None
    group: ProcessGroup = SOLO
    progress: Progress = silent
    journal: Journal = field(default_factory=NoJournal)

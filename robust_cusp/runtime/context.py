"""Where and how a run is carried out."""

import io
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch

from robust_cusp.runtime.processes import SOLO, ProcessGroup
from robust_cusp.runtime.progress import Progress, silent


class Journal(Protocol):
    """Keeps finished work, should the run be killed."""

    def load(self, key: str) -> bytes | None: ...

    def store(self, key: str, content: bytes) -> None: ...

    def entries(self, key: str) -> list[bytes]: ...

    def append(self, key: str, content: bytes) -> None: ...


class NoJournal:
    def load(self, key: str) -> bytes | None:
        return None

    def store(self, key: str, content: bytes) -> None:
        """Nothing is kept."""

    def entries(self, key: str) -> list[bytes]:
        return []

    def append(self, key: str, content: bytes) -> None:
        """Nothing is kept."""


class MemoryJournal:
    """Kept for as long as the process lives."""

    def __init__(self) -> None:
        self.pieces: dict[str, bytes] = {}
        self.logs: dict[str, list[bytes]] = {}

    def load(self, key: str) -> bytes | None:
        return self.pieces.get(key)

    def store(self, key: str, content: bytes) -> None:
        self.pieces[key] = content

    def entries(self, key: str) -> list[bytes]:
        return list(self.logs.get(key, []))

    def append(self, key: str, content: bytes) -> None:
        self.logs.setdefault(key, []).append(content)


@dataclass(frozen=True)
class _Section:
    journal: Journal
    name: str

    def load(self, key: str) -> bytes | None:
        return self.journal.load(f"{self.name}{key}")

    def store(self, key: str, content: bytes) -> None:
        self.journal.store(f"{self.name}{key}", content)

    def entries(self, key: str) -> list[bytes]:
        return self.journal.entries(f"{self.name}{key}")

    def append(self, key: str, content: bytes) -> None:
        self.journal.append(f"{self.name}{key}", content)


def pack(arrays: dict[str, Any]) -> bytes:
    """Arrays as a journal keeps them."""
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def unpack(content: bytes) -> dict[str, np.ndarray]:
    return dict(np.load(io.BytesIO(content)))


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    batch_size: int | None = None
    group: ProcessGroup = SOLO
    progress: Progress = silent
    journal: Journal = field(default_factory=NoJournal)

    def for_seed(self, seed: int) -> "Runtime":
        """With a part of the journal to itself, and its own name in the progress."""
        journal = _Section(self.journal, f"seed{seed}_")
        return replace(self, journal=journal, progress=lambda name, total: self.progress(f"{name}, seed {seed}", total))

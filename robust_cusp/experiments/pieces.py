"""The results for one chunk of images: the unit that is shared between processes and kept if a run is killed."""

import io
import json
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd


class Journal(Protocol):
    def load(self, key: str) -> bytes | None: ...

    def store(self, key: str, content: bytes) -> None: ...


class NoJournal:
    def load(self, key: str) -> bytes | None:
        return None

    def store(self, key: str, content: bytes) -> None:
        """Nothing is kept."""


@dataclass(frozen=True)
class Piece:
    samples: pd.DataFrame
    counts: dict[str, int]
    gallery: dict[str, np.ndarray]
    evidence: list[dict[str, Any]]

    def to_bytes(self) -> bytes:
        notes = {"counts": self.counts, "evidence": [row | {"png": row["png"].hex()} for row in self.evidence]}
        packed = {"samples": self.samples.to_parquet(index=False), "notes": json.dumps(notes).encode()}
        arrays = {name: np.frombuffer(content, np.uint8) for name, content in packed.items()} | self.gallery
        np.savez(buffer := io.BytesIO(), allow_pickle=False, **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Piece":
        arrays = dict(np.load(io.BytesIO(content)))
        samples, notes = pd.read_parquet(io.BytesIO(arrays.pop("samples"))), json.loads(arrays.pop("notes").tobytes())
        return cls(
            samples, notes["counts"], arrays, [row | {"png": bytes.fromhex(row["png"])} for row in notes["evidence"]]
        )

"""The results for one chunk of images: the unit that is shared between processes and kept if a run is killed."""

import io
import json
from collections import Counter
from collections.abc import Sequence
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
class ChunkResult:
    samples: pd.DataFrame
    counts: dict[str, int]
    gallery: dict[str, np.ndarray]
    evidence: list[dict[str, Any]]
    errors: list[dict[str, Any]]
    """The `text` of each error in a backward pass, and the `score` that was being attacked."""

    @classmethod
    def joined(cls, results: Sequence["Piece"]) -> "Piece":
        counts: Counter[str] = Counter()
        for result in results:
            counts.update(result.counts)
        return cls(
            pd.concat([result.samples for result in results], ignore_index=True),
            dict(counts),
            results[0].gallery,
            [row for result in results for row in result.evidence],
            [error for result in results for error in result.errors],
        )

    def to_bytes(self) -> bytes:
        evidence = [row | {"png": row["png"].hex()} for row in self.evidence]
        notes = {"counts": self.counts, "evidence": evidence, "errors": self.errors}
        files = {"samples": self.samples.to_parquet(index=False), "notes": json.dumps(notes).encode()}
        return pack({name: np.frombuffer(content, np.uint8) for name, content in files.items()} | self.gallery)

    @classmethod
    def from_bytes(cls, content: bytes) -> "Piece":
        arrays = unpack(content)
        samples = pd.read_parquet(io.BytesIO(arrays.pop("samples").tobytes()))
        notes = json.loads(arrays.pop("notes").tobytes())
        evidence = [row | {"png": bytes.fromhex(row["png"])} for row in notes["evidence"]]
        return cls(samples, notes["counts"], arrays, evidence, notes["errors"])


def pack(arrays: dict[str, Any]) -> bytes:
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def unpack(content: bytes) -> dict[str, np.ndarray]:
    return dict(np.load(io.BytesIO(content)))

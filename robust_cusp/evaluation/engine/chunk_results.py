"""One model's results for a chunk of images: the unit that is shared between processes, and kept if a run is killed."""

import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict

from robust_cusp.evaluation.examples import joined_examples
from robust_cusp.evaluation.records import Evidence
from robust_cusp.evaluation.saved_images import Segment
from robust_cusp.runtime.context import pack, unpack


class Notes(BaseModel):
    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    counts: Counter[str] = Counter()
    evidence: list[Evidence] = []
    errors: list[tuple[str | None, str]] = []
    """For each error in a backward pass, the score that was being attacked, and the error's text."""
    segments: list[Segment] = []
    """Where its attacked images were written."""


@dataclass(frozen=True)
class ChunkResult:
    samples: pd.DataFrame
    gallery: dict[str, np.ndarray]
    notes: Notes

    @classmethod
    def joined(cls, results: Sequence["ChunkResult"]) -> "ChunkResult":
        notes = Notes()
        for part in (result.notes for result in results):
            notes.counts.update(part.counts)
            notes.evidence += part.evidence
            notes.errors += part.errors
            notes.segments += part.segments
        gallery = results[0].gallery | joined_examples(result.gallery for result in results)
        return cls(pd.concat([result.samples for result in results], ignore_index=True), gallery, notes)


def results_to_bytes(results: Sequence[ChunkResult]) -> bytes:
    def packed(result: ChunkResult) -> bytes:
        files = {"samples": result.samples.to_parquet(index=False), "notes": result.notes.model_dump_json().encode()}
        return pack({name: np.frombuffer(content, np.uint8) for name, content in files.items()} | result.gallery)

    return pack({str(number): np.frombuffer(packed(result), np.uint8) for number, result in enumerate(results)})


def results_from_bytes(content: bytes) -> list[ChunkResult]:
    results = []
    for arrays in (unpack(one.tobytes()) for one in unpack(content).values()):
        samples, notes = (arrays.pop(name).tobytes() for name in ("samples", "notes"))
        results.append(ChunkResult(pd.read_parquet(io.BytesIO(samples)), arrays, Notes.model_validate_json(notes)))
    return results

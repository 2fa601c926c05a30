"""Asking a black box, within an allowance. Answers are kept, so that a resumed search asks for none again."""

import time
import zlib
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from robust_cusp.attacks.goals import is_reached
from robust_cusp.attacks.objectives import Reading, leads
from robust_cusp.models.answers import NO_ANSWER
from robust_cusp.models.model import Model
from robust_cusp.runtime.context import Journal, pack, unpack
from robust_cusp.runtime.progress import Advance, unwatched

_SECONDS_BETWEEN_SAVES = 30
_FAR = 1e30


class Oracle:
    def __init__(
        self,
        model: Model,
        allowance: int,
        journal: Journal,
        key: str = "",
        reserve: int = 0,
        advance: Advance = unwatched,
    ) -> None:
        """`reserve` is what it must leave on the model's meter. `advance` receives shares of the allowance."""
        self.model, self.journal, self.key, self.reserve, self.advance = model, journal, key, reserve, advance
        self.allowance, self.used, self.calls, self.saved_at = allowance, 0, 0, time.monotonic()
        self.log: list[tuple[int, np.ndarray]] = []
        """For each call, a checksum of its images, and their leads."""
        if stored := journal.load(key):
            arrays = unpack(stored)
            self.allowance = int(arrays["allowance"])
            self.log = list(zip(arrays["checksums"], np.split(arrays["leads"], arrays["ends"][:-1]), strict=True))
        self.known = sum(len(answers) for _, answers in self.log)

    @property
    def left(self) -> int:
        metered = self.model.meter.left - self.reserve + self.known if self.model.meter else self.allowance
        return max(0, min(self.allowance - self.used, metered))

    def leads(self, images: Tensor, labels: Tensor) -> Tensor:
        """How far the best wrong class is ahead: above 0 exactly where the answer is wrong."""
        checksum = zlib.crc32(images[:, :, 0].cpu().numpy().tobytes())
        if self.calls < len(self.log) and self.log[self.calls][0] == checksum:
            self.known -= len(images)
        else:
            del self.log[self.calls :]
            self.known = 0
            self.log.append((checksum, self._asked(images, labels).cpu().numpy()))
            if time.monotonic() > self.saved_at + _SECONDS_BETWEEN_SAVES:
                self.save()
        self.calls += 1
        self.count(len(images))
        return torch.from_numpy(self.log[self.calls - 1][1]).to(images.device)

    def count(self, queries: int) -> None:
        self.used += queries
        self.advance(queries / self.allowance)

    def save(self) -> None:
        if self.log:
            checksums, answers = zip(*self.log, strict=True)
            ends = np.cumsum([len(part) for part in answers])
            arrays = {"checksums": np.array(checksums), "leads": np.concatenate(answers), "ends": ends}
            self.journal.store(self.key, pack({"allowance": self.allowance, **arrays}))
        self.saved_at = time.monotonic()

    @torch.no_grad()
    def _asked(self, images: Tensor, labels: Tensor) -> Tensor:
        def work(rows: slice) -> Tensor:
            output = self.model(images[rows])
            lead = leads(output.logits, labels[rows]).amax(dim=1).clamp(-_FAR, _FAR)
            # Rounded scores tie.
            wrong = is_reached(output.prediction.where(output.has_answer, NO_ANSWER), labels[rows])
            return lead.clamp_min(1 / _FAR).where(wrong, lead.clamp_max(0))

        return torch.cat(self.model.in_batches(images, work))


@dataclass(frozen=True)
class Questions:
    """The margin as an objective for Square."""

    oracle: Oracle
    labels: Tensor

    def __getitem__(self, rows: Tensor) -> "Questions":
        return replace(self, labels=self.labels[rows])

    def __call__(self, images: Tensor) -> Reading:
        return Reading(lead := self.oracle.leads(images, self.labels), lead > 0)

"""A black box's answers in the order in which they came. A resumed run asks the same questions, and reads them here."""

import io
import struct
from collections import deque
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from robust_cusp.runtime.context import Journal, NoJournal

_HEADER = struct.Struct("<qq?")


@dataclass(frozen=True)
class Entry:
    """One call. It replaces whatever the log held from its position on, so an empty one marks where the log ends."""

    position: int
    forfeit: int
    """The meter's, after the call."""
    looks_alive: bool
    """The service was evidently still answering."""
    checksums: np.ndarray
    answers: np.ndarray

    def __len__(self) -> int:
        return len(self.checksums)

    def part(self, start: int, stop: int) -> "Entry":
        checksums, answers = self.checksums[start:stop], self.answers[start:stop]
        return replace(self, position=self.position + start, checksums=checksums, answers=answers)

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        buffer.write(_HEADER.pack(self.position, self.forfeit, self.looks_alive))
        np.save(buffer, self.checksums)
        np.save(buffer, self.answers)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Entry":
        buffer = io.BytesIO(content)
        position, forfeit, looks_alive = _HEADER.unpack(buffer.read(_HEADER.size))
        return cls(position, forfeit, looks_alive, np.load(buffer), np.load(buffer))


class AnswerLog:
    def __init__(self, journal: Journal, key: str) -> None:
        self.journal, self.key = journal, key
        self.is_kept = not isinstance(journal, NoJournal)
        self.position = 0
        """How many answers have been read or added."""
        self.confirmed = 0
        """How many of them came before the service was last seen to answer as it should."""
        self.unread = _standing([Entry.from_bytes(content) for content in journal.entries(key)])

    def read(self, images: Tensor) -> list[Entry]:
        """The stored answers to these images, or to as many of the first as there are."""
        found: list[Entry] = []
        wanted = _checksums(images) if self.unread else np.empty(0)
        while len(wanted) and self.unread:
            entry = self.unread.popleft()
            head = entry.part(0, len(wanted))
            if not np.array_equal(head.checksums, wanted[: len(head)]):  # the run has taken another course
                self.unread.clear()
                break
            if len(head) < len(entry):
                self.unread.appendleft(entry.part(len(head), len(entry)))
            found.append(head)
            wanted = wanted[len(head) :]
            self.position = self.confirmed = head.position + len(head)
        return found

    def add(self, images: Tensor, answers: Tensor, forfeit: int, looks_alive: bool) -> None:
        entry = Entry(self.position, forfeit, looks_alive, _checksums(images), answers.cpu().numpy())
        self.journal.append(self.key, entry.to_bytes())
        self.position += len(entry)

    def confirm(self) -> None:
        self._cut(self.position)

    def discard_unconfirmed(self) -> None:
        if self.position > self.confirmed:  # or a cut would only lose stored answers that are still unread
            self._cut(self.confirmed)

    def _cut(self, position: int) -> None:
        if self.is_kept:
            self.journal.append(self.key, Entry(position, 0, True, np.empty(0), np.empty(0)).to_bytes())
        self.position = self.confirmed = position


def _standing(entries: list[Entry]) -> deque[Entry]:
    """Without those that later ones replaced, and without a tail that may be a stopped service's."""
    kept: list[Entry] = []
    alive_until = 0
    for entry in entries:
        while kept and kept[-1].position >= entry.position:
            kept.pop()
        if kept:
            kept[-1] = kept[-1].part(0, entry.position - kept[-1].position)
        if len(entry):
            kept.append(entry)
        alive_until = entry.position + len(entry) if entry.looks_alive else min(alive_until, entry.position)
    return deque(entry for entry in kept if entry.position < alive_until)


def _checksums(images: Tensor) -> np.ndarray:
    """Sums of whole numbers, which every device adds up alike."""
    return images.detach().float().contiguous().view(torch.int32).flatten(1).sum(dim=1).cpu().numpy()

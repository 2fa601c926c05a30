"""Every call to a black box: tried again if it fails, kept in a log, and trusted only while the canaries answer."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from robust_cusp.errors import CallFailed, ServiceStopped
from robust_cusp.models.answers import NO_ANSWER
from robust_cusp.models.queries.answer_log import AnswerLog
from robust_cusp.models.queries.budget import QueryBudget
from robust_cusp.models.queries.canaries import ROUTINE, Canaries, answers_in
from robust_cusp.runtime.context import Journal

T = TypeVar("T")
Ask = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Sends the images with these row numbers. Returns what is to be kept of the answers, and their logits."""
PAUSES = (0.5, 1.0, 2.0, 4.0)
"""In seconds, before each new try of a failed call."""
SET_UP = "setup"
UNSTEADY = "unsteady"
"""The fact that a few canaries have changed their answers."""
_MANY_ALIKE = 8
"""So many equal answers in one call may be a filler."""
_WINDOWS_OF_TRUST = 4
"""Once such answers have proved true, the search's are not tested again for so long."""


class AnswersChanged(ServiceStopped):
    def __init__(self) -> None:
        super().__init__(
            "The model no longer answers as it did on images that it was asked about before. If it is another model "
            "now, give a new --out. Otherwise it has stopped answering, as when a quota is spent."
        )


class QueryMeter(QueryBudget):
    def __init__(self, limit: int, journal: Journal, key: str) -> None:
        super().__init__(limit, journal, key)
        self.form_is_known = False
        """The model has taken images of this form, so a failed call is not their fault."""
        self.log: AnswerLog | None = None
        self.canaries: Canaries | None = None
        self._facts: set[str] = set()
        self._has_called, self._trusted_until, self._last_logits = False, 0, torch.empty(0)

    def note(self, fact: str) -> None:
        """For all attempts at the run."""
        self.journal.store(f"{self.key}_{fact}", b"yes")
        self._facts.add(fact)

    def has_noted(self, fact: str) -> bool:
        return fact in self._facts or self.journal.load(f"{self.key}_{fact}") is not None

    def send(self, images: int, call: Callable[[], T]) -> T:
        """One call, which is tried again if it fails."""
        is_first, self._has_called = not self._has_called, True
        pauses = list(PAUSES)
        while True:
            self.charge(images)
            try:
                return call()
            except CallFailed as error:
                if not (self.form_is_known or (is_first and error.may_be_transient)):
                    raise
                if not pauses or images > self.unsent:
                    if self.form_is_known:
                        raise ServiceStopped(str(error)) from error
                    raise
            time.sleep(pauses.pop(0))

    @contextmanager
    def logging(self, part: str) -> Iterator[None]:
        """Keep the answers for one part of the run: `SET_UP`, or a chunk. A chunk always begins with the same `left`,
        although a resumed run skips those that it has finished."""
        start_key, end_key = f"{self.key}_{part}_start", f"{self.key}_end"
        if part != SET_UP:
            if stored := self.journal.load(start_key) or self.journal.load(end_key):
                self.used, self.forfeit = json.loads(stored)
            self.journal.store(start_key, json.dumps([self.used, self.forfeit]).encode())
        self.log = log = AnswerLog(self.journal, f"{self.key}_{part}")
        try:
            yield
            if log.position > log.confirmed:
                self._check(log)
        except AnswersChanged:
            log.discard_unconfirmed()
            raise
        finally:
            self.log = None
        if part == SET_UP:
            self.used_to_set_up = self.used
        else:
            self.journal.store(end_key, json.dumps([self.used, self.forfeit]).encode())

    def answers(self, images: Tensor, ask: Ask, decides: bool) -> Tensor:
        """Stored answers where there are any, and else fresh ones. `decides` says that a result will rest on them."""
        assert self.log is not None
        log, parts = self.log, []
        for entry in log.read(images):
            parts.append(torch.from_numpy(entry.answers).to(images.device))
            self.used, self.forfeit = self.used + len(entry), entry.forfeit
        for start in range(sum(map(len, parts)), len(images), self.in_a_call):
            rows = torch.arange(start, min(start + self.in_a_call, len(images)), device=images.device)
            self.require_room(len(rows) + ROUTINE)
            answers, logits = self._true_answers(images, rows, ask, decides)
            parts.append(answers)
            self.use(len(rows))
            if log.is_kept:
                log.add(images[rows], answers, self.forfeit, looks_alive=self._look_alive(logits))
            else:
                log.position += len(rows)
            if log.position - log.confirmed >= self.window and self.unsent >= 2 * ROUTINE:
                self._check(log)
        return torch.cat(parts)

    def _true_answers(self, images: Tensor, rows: Tensor, ask: Ask, decides: bool) -> tuple[Tensor, Tensor]:
        """A client that is throttled may fill in -1, NaN or one class for some calls, and still answer the canaries.
        But a model may also refuse an image, or give many the same class."""
        answers, logits = ask(rows)
        pauses = list(PAUSES)
        while self.canaries and len(suspects := _suspects(logits)) and (decides or self.sent >= self._trusted_until):
            # A throttle may go by the size of a call.
            tested = suspects if len(suspects) == len(rows) else suspects[:ROUTINE]
            if self.unsent < 2 * len(suspects) + 2 * ROUTINE or self.canaries.vouch_for(
                images[rows[tested]], logits[tested]
            ):
                self._trusted_until = self.sent + _WINDOWS_OF_TRUST * self.window
                break
            if not pauses:
                raise AnswersChanged
            time.sleep(pauses.pop(0))
            again, logits[suspects] = ask(rows[suspects])
            answers = answers.to(again.dtype).index_copy(0, suspects, again)  # NaN had made floats of labels
        return answers, logits

    def _look_alive(self, logits: Tensor) -> bool:
        """No filler gives two different answers."""
        both = torch.cat([logits, self._last_logits.to(logits.device)])
        self._last_logits = logits[-1:]
        return bool((answers_in(both) != NO_ANSWER).all() and (both != both[:1]).any())

    def watch(self, canaries: Canaries) -> None:
        """From now on, see now and then that these keep their answers."""
        self.canaries = canaries
        if self.is_resumed:
            self._require_healthy(canaries)

    def _require_healthy(self, canaries: Canaries) -> None:
        health = canaries.health(most=self.unsent - 2 * ROUTINE)
        if health == "stopped":
            raise AnswersChanged
        if health == "unsteady":
            self.note(UNSTEADY)

    def _check(self, log: AnswerLog) -> None:
        if self.canaries is None:
            return
        self._require_healthy(self.canaries)
        if self.canaries.are_varied:
            log.confirm()
        else:  # a filler could have matched them, which a resumed run must not forget
            log.confirmed = log.position


def _suspects(logits: Tensor) -> Tensor:
    """The rows that may hold a filler."""
    are_alike = len(logits) >= _MANY_ALIKE and bool((logits == logits[:1]).all())
    return ((answers_in(logits) == NO_ANSWER) | are_alike).nonzero()[:, 0]

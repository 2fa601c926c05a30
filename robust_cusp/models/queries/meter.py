"""The hard limit on what a black box is asked, over all attempts at a run together."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from robust_cusp.errors import CallFailed, InputError, ServiceStopped
from robust_cusp.models.output import Output
from robust_cusp.models.queries.answer_log import AnswerLog
from robust_cusp.models.queries.canaries import ROUTINE, Canaries
from robust_cusp.runtime.context import Journal

T = TypeVar("T")
Ask = Callable[[slice], tuple[Tensor, Output]]
"""Sends these rows. Returns what is to be kept, with a row for each image, and the whole output."""
PAUSES = (0.5, 1.0, 2.0, 4.0)
"""In seconds, before each new try of a failed call."""
_CALLS_IN_A_WINDOW = 4
_MOST_WINDOWS = 200
"""More would lose less to an outage, but make the calls of a large run too small to be fast."""
_SPARE_WINDOWS, _SPARE_QUERIES = 2.5, 60
"""What two interruptions cost: the answers that are lost with them, and setting up again."""


class LimitReached(InputError):
    """The queries are spent."""


class QueryMeter:
    """Every image that is sent counts, whatever it is sent for and whether or not an answer comes.

    The run plans with `left`, which holds a reserve back for checks and mishaps. So it takes the same course whether
    or not it is interrupted, unless that reserve runs out.
    """

    def __init__(self, limit: int, journal: Journal, key: str) -> None:
        self.limit, self.journal, self.key = limit, journal, key
        self.sent = sum(map(int, journal.entries(f"{key}_sent")))
        self.is_resumed = self.sent > 0
        self.used = 0
        """The answers that the run has taken, fresh or stored."""
        self.used_to_set_up = 0
        self.forfeit = 0
        """What mishaps have cost beyond the reserve."""
        self.form_is_known = False
        """The model has taken images of this form, so a failed call is not their fault."""
        self.log: AnswerLog | None = None
        self.canaries: Canaries | None = None
        self.is_unsteady = journal.load(f"{key}_unsteady") is not None
        """A few clean images have changed their answers."""
        self._has_called = False

    @property
    def window(self) -> int:
        """The queries between two checks. At the square root, the checks cost as much as one outage does."""
        return max(math.isqrt(ROUTINE * self.limit), self.limit // _MOST_WINDOWS)

    @property
    def reserve(self) -> int:
        """For the checks; and for interruptions, or for recognising the model when the finished run is asked for."""
        spare = max(_SPARE_WINDOWS * self.window, self.used_to_set_up + self.window) + _SPARE_QUERIES
        return min(self.limit // 4, self.window + int(spare))

    @property
    def left(self) -> int:
        return max(0, self.limit - self.reserve - self.forfeit - self.used)

    def send(self, images: int, call: Callable[[], T]) -> T:
        """One call, which is tried again if it fails."""
        is_first, self._has_called = not self._has_called, True
        pauses = list(PAUSES)
        while True:
            self._charge(images)
            try:
                return call()
            except CallFailed as error:
                if not (self.form_is_known or (is_first and error.may_pass)):
                    raise
                if not pauses or images > self.limit - self.sent:
                    if self.form_is_known:
                        raise ServiceStopped(str(error)) from error
                    raise
            time.sleep(pauses.pop(0))

    def _charge(self, images: int) -> None:
        self._require_room(images)
        self.sent += images
        self.journal.append(f"{self.key}_sent", str(images).encode())

    def _require_room(self, queries: int) -> None:
        if self.sent + queries > self.limit:
            raise LimitReached(
                f"The run needs more than its limit of {self.limit:,} queries in all, and has stopped. Give more "
                "--queries, or fewer epsilons or attacks."
            )

    @contextmanager
    def logging(self, part: str) -> Iterator[None]:
        """Keep the answers for one part of the run. It always begins with the same `left`, although a resumed run
        skips the parts that it has finished."""
        start_key, end_key = f"{self.key}_{part}_start", f"{self.key}_end"
        if self.used_to_set_up:
            if stored := self.journal.load(start_key) or self.journal.load(end_key):
                self.used, self.forfeit = json.loads(stored)
            self.journal.store(start_key, json.dumps([self.used, self.forfeit]).encode())
        self.log = log = AnswerLog(self.journal, f"{self.key}_{part}")
        try:
            yield
            if log.position > log.confirmed:
                self._check(log)
        finally:
            self.log = None
        if self.used_to_set_up:
            self.journal.store(end_key, json.dumps([self.used, self.forfeit]).encode())
        else:
            self.used_to_set_up = self.used

    def answers(self, images: Tensor, ask: Ask, decides: bool) -> Tensor:
        """Stored answers where there are any, and else fresh ones. `decides` says that a result will rest on them."""
        assert self.log is not None
        log, parts = self.log, []
        for entry in log.read(images):
            parts.append(torch.from_numpy(entry.answers).to(images.device))
            self.used, self.forfeit = self.used + len(entry), entry.forfeit
        in_a_call = max(1, self.window // _CALLS_IN_A_WINDOW)
        for start in range(sum(map(len, parts)), len(images), in_a_call):
            rows = slice(start, start + in_a_call)
            self._require_room(len(images[rows]) + ROUTINE)
            answers, output = ask(rows)
            parts.append(answers.to(images.device))
            self.used += len(answers)
            cushion = min(self.reserve // 2, 2 * in_a_call + ROUTINE)  # for one more failed call, and the last check
            self.forfeit = max(self.forfeit, self.sent - self.used + cushion - self.reserve)
            all_answered = bool(output.has_answer.all())
            are_varied = all_answered and bool((output.logits != output.logits[:1]).any())
            log.add(images[rows], answers, self.forfeit, is_sound=are_varied)
            is_due = log.position - log.confirmed >= self.window or (decides and not all_answered)
            if is_due and self.sent + 2 * ROUTINE <= self.limit:
                self._check(log)
        return torch.cat(parts)

    def watch(self, canaries: Canaries) -> None:
        """From now on, see now and then that these keep their answers."""
        self.canaries = canaries
        if self.is_resumed:
            self.require_healthy()

    def require_healthy(self) -> None:
        assert self.canaries is not None
        health = self.canaries.health(most=self.limit - self.sent - 2 * ROUTINE)
        if health == "stopped":
            raise AnswersChanged
        if health == "unsteady":
            self.is_unsteady = True
            self.journal.store(f"{self.key}_unsteady", b"yes")

    def _check(self, log: AnswerLog) -> None:
        if self.canaries is None:
            return
        try:
            self.require_healthy()
        except AnswersChanged:
            log.discard_unconfirmed()
            raise
        if self.canaries.are_varied:
            log.confirm()
        else:  # a filler could have matched them
            log.confirmed = log.position


class AnswersChanged(ServiceStopped):
    def __init__(self) -> None:
        super().__init__(
            "The model no longer answers as it did on images that it was asked about before. If it is another model "
            "now, give a new --out. Otherwise it has stopped answering, as when a quota is spent."
        )

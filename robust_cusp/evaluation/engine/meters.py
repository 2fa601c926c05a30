"""Each black box's limit on queries, which holds over all attempts at a run together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from robust_cusp.errors import InputError
from robust_cusp.evaluation.preparation.subjects import Candidate
from robust_cusp.evaluation.settings import SweepSettings
from robust_cusp.models.queries import QueryMeter
from robust_cusp.runtime.context import Journal, Runtime


def total_queries(candidate: Candidate, settings: SweepSettings) -> int | None:
    """None for a model whose weights the attacker has."""
    if settings.access_to(candidate.loaded.access) == "weights":
        return None
    return settings.query_limit * len(candidate.dataset.test.stratified(settings.samples, settings.seed))


class MeteredJournal:
    """Whatever is kept, the count of queries is kept with it."""

    def __init__(self, journal: Journal, meters: Sequence[QueryMeter | None]) -> None:
        self.journal, self.meters = journal, meters

    def load(self, key: str) -> bytes | None:
        return self.journal.load(key)

    def store(self, key: str, content: bytes) -> None:
        self.keep_counts()
        self.journal.store(key, content)

    def keep_counts(self) -> None:
        for number, meter in enumerate(self.meters):
            if meter:
                self.journal.store(f"queries{number}", str(meter.spent).encode())


@contextmanager
def metered(candidates: Sequence[Candidate], settings: SweepSettings, runtime: Runtime) -> Iterator[MeteredJournal]:
    limits = [total_queries(candidate, settings) for candidate in candidates]
    if any(limits) and runtime.group.size > 1:
        raise InputError("A limit on queries cannot be shared among processes. Run it without torchrun.")
    meters = [
        QueryMeter(limit, int(runtime.journal.load(f"queries{number}") or 0)) if limit else None
        for number, limit in enumerate(limits)
    ]
    journal = MeteredJournal(runtime.journal, meters)
    try:
        yield journal
    finally:
        journal.keep_counts()

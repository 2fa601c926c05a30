"""Each black box's limit on queries, which holds over all attempts at a run together."""

from collections.abc import Sequence

from robust_cusp.errors import InputError
from robust_cusp.evaluation.preparation.subjects import Candidate
from robust_cusp.evaluation.settings import SweepSettings
from robust_cusp.models.queries.meter import QueryMeter
from robust_cusp.runtime.context import MemoryJournal, NoJournal, Runtime


def total_queries(candidate: Candidate, settings: SweepSettings) -> int | None:
    """None for a model whose weights the attacker has."""
    if settings.access_to(candidate.loaded.access) == "weights":
        return None
    return settings.query_limit * len(candidate.dataset.test.stratified(settings.samples, settings.seed))


def meters_for(candidates: Sequence[Candidate], settings: SweepSettings, runtime: Runtime) -> list[QueryMeter | None]:
    limits = [total_queries(candidate, settings) for candidate in candidates]
    if any(limits) and runtime.group.size > 1:
        raise InputError("A limit on queries cannot be shared among processes. Run it without torchrun.")
    journal = runtime.journal
    if isinstance(journal, NoJournal) and not all(limits):  # doubt about another model starts the sweep again
        journal = MemoryJournal()
    return [QueryMeter(limit, journal, f"queries{number}") if limit else None for number, limit in enumerate(limits)]

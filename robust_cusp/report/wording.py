"""Numbers and names in sentences."""

import math
from collections.abc import Iterable
from typing import Any

from robust_cusp.evaluation.results import Sweep
from robust_cusp.threats.epsilon import format_eps
from robust_cusp.threats.registry import THREATS


def percent(share: float) -> str:
    return "–" if math.isnan(share) else f"{share:.1%}"


def decimal(value: float, digits: int = 2) -> str:
    return "–" if math.isnan(value) else f"{value:.{digits}f}"


def interval(row: Any, name: str) -> str:
    return f"{percent(row[f'{name}_low'])} to {percent(row[f'{name}_high'])}"


def with_interval(row: Any, name: str) -> str:
    return "–" if math.isnan(row[name]) else f"{percent(row[name])} ({interval(row, name)})"


def eps_text(norm: str, eps: float) -> str:
    return f"{THREATS[norm].symbol} ε = {format_eps(eps)}"


def eps_in_words(norm: str, eps: float) -> str:
    return f"{THREATS[norm].in_words(eps)} ({eps_text(norm, eps)})"


def measure_of(sweep: Sweep) -> str:
    return "Accuracy" if sweep.target is None else "Target rate"


def threat_in_words(sweep: Sweep, eps: float) -> str:
    mask, target = sweep.settings.mask, sweep.target
    words = eps_in_words(sweep.norm, eps) + (f", within {mask}" if mask else "")
    return words + (f", to make the answer {target}" if target else "")


def listed(words: Iterable[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last

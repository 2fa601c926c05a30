"""Epsilons as users type them, and as reports show them."""

import math
from collections.abc import Iterable

from robust_cusp.errors import InputError

MAX_POINTS = 1000
DEFAULT_POINTS = 8
_FORMS = "Write it as 0.03, 8/255, a list (0.01,0.03), a range (0.01:0.3) or a range with a step (0:0.3:0.05)."


def parse_number(text: str) -> float:
    """A decimal or a fraction such as 8/255. Raises ValueError for anything else, NaN and infinity included."""
    numerator, slash, denominator = text.partition("/")
    try:
        value = float(numerator) / (float(denominator) if slash else 1)
    except ZeroDivisionError as error:
        raise ValueError(text) from error
    if not math.isfinite(value):
        raise ValueError(text)
    return value


def parse_eps(spec: str | float | Iterable[str | float], points: int | None = None) -> tuple[float, ...]:
    """Sorted, distinct epsilons."""
    spec = spec.tolist() if hasattr(spec, "tolist") else spec
    text = str(spec) if isinstance(spec, str) or not isinstance(spec, Iterable) else ",".join(map(str, spec))
    parts = [part.strip() for part in text.split(",") if part.strip()]
    if any(len(part) > 1 and part[0] == "0" and part[1].isdigit() for part in parts):
        raise InputError(f"--eps {text} seems to use a decimal comma. Commas separate epsilons: write 0.03, not 0,03.")
    values: set[float] = set()
    for part in parts:
        values.update(_expand(part, DEFAULT_POINTS if points is None else points))
        _check_count(len(values), text[:60])
    if not values:
        raise InputError(f"--eps is empty. {_FORMS}")
    return tuple(sorted(values))


def _expand(part: str, points: int) -> list[float]:
    try:
        numbers = [parse_number(number) for number in part.split(":")]
    except ValueError:
        numbers = []
    if not 1 <= len(numbers) <= 3:
        raise InputError(f"--eps {part} is not a finite number or a range. {_FORMS}")
    if min(numbers) < 0:
        raise InputError(f"--eps {part} is negative. Epsilon is a distance: give 0 or more.")
    if len(numbers) == 1:
        return [abs(numbers[0])]
    low, high, *step = numbers
    if low > high:
        raise InputError(f"--eps {part} runs backwards. Put the smaller end first.")
    if step:
        if step[0] == 0:
            raise InputError(f"--eps {part} has a step of 0. Give a positive step.")
        _check_count((high - low) / step[0] + 1 - 1e-9, part)
        return [_tidy(low + step[0] * index) for index in range(math.floor((high - low) / step[0] + 1e-9) + 1)]
    if points < 2:
        raise InputError(f"--points {points} cannot hold both ends of {part}. Give 2 or more.")
    _check_count(points, part)
    shares = (index / (points - 1) for index in range(1, points - 1))
    return (
        [low, *(_tidy(low * (high / low) ** share if low else high * share) for share in shares), high]
        if low < high
        else [low]
    )


def _tidy(value: float) -> float:
    """Without the rounding error of repeated steps, so that 3/255 is the same number however it was asked for."""
    levels = round(value * 255)
    return levels / 255 if math.isclose(value * 255, levels, rel_tol=1e-11) else float(f"{value:.12g}")


def _check_count(count: float, text: str) -> None:
    if count > MAX_POINTS:
        raise InputError(
            f"--eps {text} has more than {MAX_POINTS:,} points, the limit. Use a larger step or fewer points."
        )


def format_eps(eps: float, digits: int = 3) -> str:
    if eps >= 1000 and eps % 1 == 0:
        return f"{eps:.0f}"
    levels = eps * 255
    if abs(levels - round(levels, 2)) < 1e-9 and round(eps, 4) != eps:
        return f"{levels:g}/255"
    return f"{eps:.{digits}g}"

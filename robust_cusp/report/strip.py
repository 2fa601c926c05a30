"""Broken images before and after, for the top of the page."""

import base64
import io
from dataclasses import dataclass

import numpy as np

from robust_cusp.attacks.registry import ADAPTIVE, CLEAN
from robust_cusp.data.preprocessing import to_picture
from robust_cusp.evaluation.examples import EXAMPLES
from robust_cusp.evaluation.results import Sweep
from robust_cusp.report.wording import eps_text

_SHOWN, _LARGEST_SIDE = 4, 320


@dataclass(frozen=True)
class Example:
    model: str
    source: str
    size: str
    before: str
    """A PNG file in base64, as is `after`."""
    after: str
    label: str
    prediction: str


def examples_of(*sweeps: Sweep) -> list[Example]:
    """The sweeps and their models take turns, and no image comes twice."""
    by_model = [_examples(sweep, number) for sweep in sweeps for number in range(len(sweep.models))]
    shown: dict[str, Example] = {}
    for _ in range(_SHOWN):
        for own in by_model:
            if example := next((example for example in own if example.before not in shown), None):
                shown[example.before] = example
    return list(shown.values())[: max(_SHOWN, len(sweeps))]


def _examples(sweep: Sweep, number: int) -> list[Example]:
    record, stored = sweep.record.models[number], _stored(sweep, number)
    examples = []
    for row in np.flatnonzero(stored["labels"] != stored["predictions"]):
        source = sweep.record.data.name
        if "index" in stored:
            file = sweep.source_files[index := stored["index"][row]]
            source = f"{source}, image {index}" if file == source else file
        pictures = (_encoded(stored[part][row]) for part in ("clean", "images"))
        classes = (record.class_name(stored[part][row]) for part in ("labels", "predictions"))
        examples.append(
            Example(record.name, source, eps_text(sweep.norm, float(stored["eps"][row])), *pictures, *classes)
        )
    return examples


def _stored(sweep: Sweep, number: int) -> dict[str, np.ndarray]:
    """Runs before format 4 have no examples, so their gallery's attacked images serve."""
    cells = sweep.gallery_of(number)
    if EXAMPLES in cells:
        return cells[EXAMPLES]
    cell = cells[min(cells, key=lambda attack: (attack == CLEAN, attack == ADAPTIVE))]
    return cell | {"clean": cells[CLEAN]["images"], "eps": np.full(len(cell["labels"]), cell["eps"])}


def _encoded(image: np.ndarray) -> str:
    picture = to_picture(image.astype(np.float32)[: 3 if len(image) in (3, 4) else 1])
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    picture.save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()

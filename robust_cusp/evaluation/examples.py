"""The few broken images that a report opens with: of different classes, and broken by the smallest changes."""

from collections.abc import Iterable

import numpy as np

EXAMPLES = "broken examples"
"""Their place in a gallery, which no attack's name can take."""
_SHOWN = 4


def telling_rows(labels: np.ndarray, eps: np.ndarray) -> np.ndarray:
    order = np.argsort(eps, kind="stable")
    is_repeat = np.ones(len(order), bool)
    is_repeat[np.unique(labels[order], return_index=True)[1]] = False
    return order[np.argsort(is_repeat, kind="stable")[:_SHOWN]]


def joined_examples(galleries: Iterable[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """From those of all chunks, since one chunk of sorted data holds a single class."""
    galleries = list(galleries)
    keys = [key for key in galleries[0] if key.startswith(EXAMPLES)]
    joined = {key: np.concatenate([gallery[key] for gallery in galleries]) for key in keys}
    rows = telling_rows(joined[f"{EXAMPLES}/labels"], joined[f"{EXAMPLES}/eps"])
    return {key: values[rows] for key, values in joined.items()}

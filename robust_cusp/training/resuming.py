"""Training that goes on from its last stored epoch."""

import io
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from robust_cusp.runtime.progress import Progress
from robust_cusp.training.loop import Trainer

_SECONDS_BETWEEN_GPU_CHECKPOINTS = 20


def remaining_epochs(
    trainer: Trainer,
    kept: dict[str, Any],
    load: Callable[[], bytes | None],
    store: Callable[[bytes], None],
    progress: Progress,
    title: str,
) -> Iterator[None]:
    """Yields after each epoch. Whatever the caller then puts in `kept` is stored with it, and restored."""
    if content := trainer.group.from_main(load):
        state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        trainer.restore(state)
        kept.update({name: state[name] for name in kept})
    advance, stored_at = progress(title, trainer.recipe.epochs - trainer.epochs_done), time.monotonic()
    while trainer.epochs_done < trainer.recipe.epochs:
        trainer.train_epoch(advance)
        yield
        # On a GPU an epoch can take less time than storing it.
        due = trainer.device.type == "cpu" or time.monotonic() - stored_at > _SECONDS_BETWEEN_GPU_CHECKPOINTS
        if due and trainer.group.is_main:
            torch.save(trainer.state() | kept, buffer := io.BytesIO())
            store(buffer.getvalue())
            stored_at = time.monotonic()

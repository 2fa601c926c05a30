"""The processes that `torchrun` started, or this one alone."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from robust_cusp.errors import InputError
from robust_cusp.runtime.devices import choose_device

T = TypeVar("T")


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """The main process alone reads and writes the cache and the run folder, so machines need no shared disk."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every member's value, in rank order, for every member."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value)
        return values

    def from_main(self, work: Callable[[], T]) -> T:
        """Run `work` in the main process and give everyone its result, or its complaint about the input."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome[0] = work()
            except InputError as error:
                outcome[0] = error
        distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        return outcome[0]


SOLO = ProcessGroup()


@contextmanager
def joined_group(device_name: str | None) -> Iterator[tuple[ProcessGroup, torch.device]]:
    """This process's place in the group, and its own device."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        yield SOLO, choose_device(device_name)
        return
    device = choose_device(device_name, int(os.environ["LOCAL_RANK"]))
    if distributed.is_initialized():  # one run within another
        yield ProcessGroup(distributed.get_rank(), distributed.get_world_size()), device
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # Members wait for the slowest one's share of the images, which can take far longer than the default allows.
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=24))
    yield ProcessGroup(distributed.get_rank(), distributed.get_world_size()), device
    # Not after an error: under NCCL this waits for the others, who wait for this one. torchrun ends them instead.
    distributed.destroy_process_group()

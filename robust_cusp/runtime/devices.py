"""Choosing the device and the arithmetic."""

import os
import platform
import random
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from robust_cusp.errors import InputError, first_line

DEVICE_VARIABLE = "ROBUST_CUSP_DEVICE"


def choose_device(name: str | None = None, gpu: int | None = None) -> torch.device:
    """`gpu` is this process's own, among several: touching another would take memory on it."""
    name = name or os.environ.get(DEVICE_VARIABLE) or "auto"
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if gpu is not None and name.startswith("cuda"):
        name = f"cuda:{gpu}"
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"The device {name!r} cannot be used here ({first_line(error)}). Try --device cpu, or leave it out."
        ) from error
    return probe.device


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an exception for it; its libraries, MPS and the CPU say so in words."""
    words = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "DefaultCPUAllocator")
    return isinstance(error, torch.OutOfMemoryError) or any(word in str(error) for word in words)


def is_device_fault(error: Exception) -> bool:
    """Such an error says nothing about the model, so it must never be read as a missing gradient."""
    return is_out_of_memory(error) or any(
        word in str(error) for word in ("CUDA error", "CUDNN_STATUS", "CUBLAS_STATUS")
    )


@contextmanager
def unless_it_fails() -> Iterator[None]:
    """For a trial that may not suit the user's model, and is then dropped. A device's fault still stops the run."""
    try:
        yield
    except Exception as error:
        if is_device_fault(error):
            raise


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"{torch.cpu.get_capabilities().get('cpu_name', platform.machine())}, {torch.get_num_threads()} threads"
    return str(device)


@cache
def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is slower than float32, so only real instructions count."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # ATEN_CPU_CAPABILITY may hold torch to less than the CPU has.
    if device.type != "cpu" or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def mixed_precision(device: torch.device, wanted: bool = True) -> torch.autocast:
    """bf16 where it is native. Inside any other autocast block torch would keep stale copies of the weights cached."""
    return torch.autocast(device.type, torch.bfloat16, enabled=wanted and has_native_bf16(device), cache_enabled=False)


def uncompiled() -> AbstractContextManager[Any]:
    """A compiled model would compile again for each batch size and mode, and miscompiles our torch function modes."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """Switch off TF32, which CUDA convolutions use by default, and any autocast that the caller is in.

    cuDNN is also held to repeatable kernels, so that a resumed run can equal an unbroken one.
    """
    backends: Any = torch.backends
    switches = [
        backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul, backends.mkldnn.conv,
    ]  # fmt: skip
    before = [switch.fp32_precision for switch in switches]
    # torch has an older interface for the same, which raises on being read unless the two agree.
    matmul_before, cudnn_before = "highest", True
    with suppress(RuntimeError):
        matmul_before = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        cudnn_before = backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = False
    for switch in switches:
        switch.fp32_precision = "ieee"
    choice_before = backends.cudnn.deterministic, backends.cudnn.benchmark
    backends.cudnn.deterministic, backends.cudnn.benchmark = True, False
    try:
        with torch.autocast(device.type, enabled=False), uncompiled():
            yield
    finally:
        backends.cudnn.deterministic, backends.cudnn.benchmark = choice_before
        torch.set_float32_matmul_precision(matmul_before)
        backends.cudnn.allow_tf32 = cudnn_before
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


@contextmanager
def private_randomness(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators for code that draws from them, and put them back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    mps_state = torch.mps.get_rng_state() if device.type == "mps" else None
    try:
        with torch.random.fork_rng(devices=gpus, device_type="cuda"):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed_all(seed)
            if mps_state is not None:
                torch.mps.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if mps_state is not None:
            torch.mps.set_rng_state(mps_state)

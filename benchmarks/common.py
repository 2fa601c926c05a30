"""What the benchmarks share: running a command while measuring it, and printing a table."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from robust_cusp.runtime.devices import device_name, has_native_bf16

WITHOUT_BF16 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
"""Holds an x86 CPU to what most laptops have."""
ARITHMETICS = {"as it is": {}, "held to AVX2": WITHOUT_BF16}


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_bytes: int


class Counted(nn.Module):
    """Counts forward and backward passes in images, in the same way for both sides."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, passes = model, [0]
        # Functions survive the deep copy that robust-cusp makes of a model, so the copy counts into the same list.
        self.count = lambda rows: passes.__setitem__(0, passes[0] + len(rows))
        self.passes = lambda: passes[0]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        self.count(images)
        logits = self.model(images)
        if logits.requires_grad:
            logits.register_hook(self.count)
        return logits


def run_measured(arguments: Sequence[str], environment: Mapping[str, str] | None = None) -> Measured:
    """Run Python with these arguments in a process of its own."""
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *arguments], env={**os.environ, **(environment or {})}, stdout=sys.stderr
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {' '.join(arguments)}")
    return Measured(time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]], device: torch.device) -> None:
    print(f"\n{device_name(device)}; native bf16: {has_native_bf16(device)}; torch {torch.__version__}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The machine's best measured rate of matrix products, in operations a second.

    A 1x1 convolution is the same product through another library, which on some CPUs is much the faster.
    """
    side = 8192 if device.type == "cuda" else 2048
    matrix, best = torch.randn(side, side, device=device, dtype=dtype), float("inf")
    as_maps = matrix.view(1, side // 32, 32, side).permute(0, 3, 1, 2)
    for product in (lambda: matrix @ matrix, lambda: torch.conv2d(as_maps, matrix[..., None, None])) * 4:
        started = time.perf_counter()
        product()[0, 0].sum().item()
        best = min(best, time.perf_counter() - started)
    return 2 * side**3 / best

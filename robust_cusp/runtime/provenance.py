"""What a run records about the software and the machine."""

import platform
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from robust_cusp import __version__
from robust_cusp.runtime.devices import device_name

_PACKAGES = (
    "torch",
    "torchvision",
    "numpy",
    "pillow",
    "adversarial-robustness-toolbox",
    "torchattacks",
    "pyautoattack",
    "timm",
)


def provenance(device: torch.device, processes: int) -> dict[str, Any]:
    versions = {"robust-cusp": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return {
        "date": f"{datetime.now(UTC):%Y-%m-%d}",
        "versions": versions,
        "device": str(device),
        "hardware": device_name(device),
        "processes": processes,
    }

"""An earlier release of robust-cusp, from this repository's history, to measure against."""

import subprocess
import tarfile
from pathlib import Path

RELEASE = "baa5d2a"
"""Version 0.2.0."""
# It asks only what the CPU has, and would emulate bf16 on one that is held to AVX2.
_START = (
    "import sys, torch; sys.path.insert(0, sys.argv.pop(1)); found = torch.cpu.get_capabilities(); "
    "torch.cpu.get_capabilities = lambda: found if torch.backends.cpu.get_cpu_capability() == 'AVX512' else {}; "
    "import runpy; runpy.run_module('robust_cusp', run_name='__main__')"
)


def commands(scratch: Path) -> dict[str, list[str]]:
    """Python's arguments that start each version's command line."""
    archive = scratch / "release.tar"
    subprocess.run(["git", "archive", "-o", archive, RELEASE, "robust_cusp"], cwd=Path(__file__).parents[1], check=True)
    with tarfile.open(archive) as files:
        files.extractall(scratch / "release", filter="data")
    return {"0.2.0": ["-c", _START, str(scratch / "release")], "now": ["-m", "robust_cusp"]}

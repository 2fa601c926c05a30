#!/usr/bin/env bash
# The CUDA tests, the benchmarks and a full-width paired training, on a GPU.
# Usage: benchmarks/gpu.sh [FASHION_MNIST]   where the argument is anything that --data takes.
# The training is timed only if its models are not cached yet.
set -euo pipefail
cd "$(dirname "$0")/.."
python="${PYTHON:-python}"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT

"$python" -c "import torch; assert torch.cuda.is_available(), 'There is no CUDA device here.'"
"$python" -m pytest tests/test_cuda.py
"$python" benchmarks/speed.py --widths 64 --images 4096 --epochs 2 --peers torchattacks art
"$python" benchmarks/training.py --widths 64 --images 12000
time "$python" -m robust_cusp train --data "${1:-fashion-mnist}" --methods baseline,cusp --out "$scratch/models"

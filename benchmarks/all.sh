#!/usr/bin/env bash
# Every figure of docs/performance.md, and the comparisons of strength. It takes about four hours on two cores.
# Usage: benchmarks/all.sh WEIGHTS FASHION_MNIST MNIST CIFAR10 PHOTOS   The last four are paths, as for --data.
set -euo pipefail
weights="$1" fashion="$2" mnist="$3" cifar10="$4" photos="$5"
run() { "${PYTHON:-python}" "$(dirname "$0")/$1.py" "${@:2}"; }

run default_command
run user_model
run worst_case --weights "$weights" --fashion "$fashion" --mnist "$mnist" --cifar10 "$cifar10" --seeds 3
run threats --weights "$weights" --mnist "$mnist" --cifar10 "$cifar10"
run time_to_accuracy --fashion "$fashion"
run features --weights "$weights" --fashion "$fashion" --photos "$photos"
run speed --widths 16 --images 500 --epochs 2 --rounds 3 --peers torchattacks art
run one_attack
run training
run scaling

"""Survivors and passes of `worst-case` under L0, L1, the patch and rotation, beside another tool for each."""

import argparse
import logging
import sys
import time
from pathlib import Path

import numpy as np
import reference_models
import torch
from common import Counted, print_table
from threat_peers import PEERS, is_right

import robust_cusp
from robust_cusp.runtime.devices import choose_device

DEGREES = (2, 5, 10, 20, 30)
# Each model's data, number of images, and sizes.
CASES = {
    "cifar10-vnncomp-resnet2b": (
        "cifar10",
        200,
        {"l0": (1, 2, 4, 8, 16), "l1": (2, 4, 6, 9, 12), "patch": (2, 3, 4, 5, 6), "spatial": DEGREES},
    ),
    "cifar10-resnet20": (
        "cifar10",
        50,
        {"l0": (1, 2, 3, 5, 8), "l1": (0.5, 1, 2, 3, 4), "patch": (1, 2, 3, 4, 5), "spatial": DEGREES},
    ),
    "mnist-trades-smallcnn": (
        "mnist",
        200,
        {"l0": (2, 4, 8, 12, 16), "l1": (3, 5, 7, 10, 14), "patch": (2, 3, 4, 6, 8), "spatial": DEGREES},
    ),
}


def measured(name: str, norm: str, side: str, options: argparse.Namespace, device: torch.device) -> list[str]:
    data, count, sizes = CASES[name][0], CASES[name][1], CASES[name][2][norm]
    images, labels = (
        one.to(device) for one in reference_models.first_images(getattr(options, data), count, options.part)
    )
    model = Counted(reference_models.trained(name, options.weights)).to(device).eval()
    started = time.perf_counter()
    if side == "ours":
        result = robust_cusp.sweep(
            model, (images, labels), sizes, attacks="worst-case", norm=norm, seed=options.seed, device=device
        )
        survivors, side = [round(share * count) for share in result.summary["accuracy"][1:]], f"ours ({result.verdict})"
    else:
        np.random.seed(0)
        torch.manual_seed(0)
        (side, peer), right = PEERS[norm], is_right(model, images, labels)
        survivors = [int(left.sum()) for left in peer(model, images[right], labels[right], sizes)]
    row = [name, f"{norm}: {', '.join(map(str, sizes))}", side, ", ".join(map(str, survivors)), f"{model.passes():,}"]
    print(*row, seconds := f"{time.perf_counter() - started:.0f}", sep=" | ", file=sys.stderr, flush=True)
    return [*row, seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, required=True, help="the folder that holds the .pt files")
    for name in ("mnist", "cifar10"):
        parser.add_argument(f"--{name}", default=name, help="as for --data")
    parser.add_argument("--models", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--norms", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--sides", nargs="+", choices=["ours", "peer"], default=["ours", "peer"])
    parser.add_argument("--part", choices=["test", "train"], default="test", help="tune on train")
    parser.add_argument("--seed", type=int, default=0, help="of our search")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    device = choose_device(options.device)
    rows = [
        measured(name, norm, side, options, device)
        for norm in options.norms
        for name in options.models
        for side in options.sides
    ]
    print_table(["Model", "Sizes", "Search", "Survivors", "Passes", "Seconds"], rows, device)


if __name__ == "__main__":
    main()

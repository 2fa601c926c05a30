"""Survivors, passes and time of `worst-case` beside the standard AutoAttack, on the first test images; and of its
quick effort beside a sweep of PGD-20."""

import argparse
import logging
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import reference_models
import torch
from common import Counted, print_table
from pyautoattack import AutoAttack
from torch import nn

import robust_cusp
from robust_cusp.runtime.devices import choose_device
from robust_cusp.threats.epsilon import parse_eps


@dataclass(frozen=True)
class Case:
    weights: str
    data: str
    norm: str
    eps: str
    images: int = 200


CASES = [
    Case("cifar10-vnncomp-resnet2b", "cifar10", "linf", "1/255:8/255:1/255"),
    Case("fashion-wongkolter", "fashion", "linf", "0.025:0.2:0.025"),
    Case("mnist-wongkolter", "mnist", "linf", "0.1,0.15"),
    Case("mnist-trades-smallcnn", "mnist", "linf", "0.3"),
    Case("cifar10-resnet20", "cifar10", "linf", "0.5/255,1/255", images=100),
    Case("cifar10-vnncomp-resnet2b", "cifar10", "l2", "0.25,0.5,1"),
    Case("mnist-wongkolter", "mnist", "l2", "1,1.5,2"),
]


Search = Callable[[nn.Module, torch.Tensor, torch.Tensor, Case], list[int]]
"""Gives the survivors at each epsilon."""


def ours(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, case: Case, **options: object) -> list[int]:
    settings = {"attacks": "worst-case", "norm": case.norm, "device": images.device} | options
    summary = robust_cusp.sweep(model, (images, labels), case.eps, **settings).summary
    return [round(share * len(labels)) for share in summary["accuracy"][1:]]


def autoattack(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, case: Case) -> list[int]:
    survivors = []
    for eps in parse_eps(case.eps):
        attack = AutoAttack(model, norm=case.norm.capitalize(), eps=eps, seed=0, device=images.device)
        attacked = attack.run_standard_evaluation(images, labels, batch_size=len(images))[0]
        survivors.append(int((model(attacked).argmax(dim=1) == labels).sum()))
    return survivors


def measured(case: Case, name: str, search: Search, options: argparse.Namespace, device: torch.device) -> list[str]:
    images, labels = reference_models.first_images(getattr(options, case.data), case.images)
    model = Counted(reference_models.trained(case.weights, options.weights)).to(device).eval()
    started = time.perf_counter()
    survivors = search(model, images.to(device), labels.to(device), case)
    row = [case.weights, f"{case.norm}: {case.eps}", name, ", ".join(map(str, survivors)), f"{model.passes():,}"]
    print(*row, seconds := f"{time.perf_counter() - started:.0f}", sep=" | ", file=sys.stderr, flush=True)
    return [*row, seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, required=True, help="the folder that holds the .pt files")
    for name, default in (("mnist", "mnist"), ("fashion", "fashion-mnist"), ("cifar10", "cifar10")):
        parser.add_argument(f"--{name}", default=default, help="as for --data")
    parser.add_argument("--seeds", type=int, default=1, help="of our search")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--ours-only", action="store_true", help="skip AutoAttack, which takes nearly all of the time")
    options, rows = parser.parse_args(), []
    logging.disable(logging.WARNING)
    device = choose_device(options.device)
    robust_cusp.sweep  # noqa: B018 (loads the package before any clock starts)
    for case in CASES:
        searches: dict[str, Search] = {f"seed {seed}": partial(ours, seed=seed) for seed in range(options.seeds)}
        if len(parse_eps(case.eps)) == 8:
            searches |= {"quick": partial(ours, effort="quick"), "pgd": partial(ours, attacks="pgd")}
        searches |= {} if options.ours_only else {"AutoAttack": autoattack}
        rows += [measured(case, name, search, options, device) for name, search in searches.items()]
    print_table(["Model", "Epsilons", "Search", "Survivors", "Passes", "Seconds"], rows, device)


if __name__ == "__main__":
    main()

"""Survivors, passes and time of `worst-case` beside the standard AutoAttack, on the first 200 test images."""

import argparse
import logging
import time
from dataclasses import dataclass
from pathlib import Path

import reference_models
import torch
from common import print_table
from pyautoattack import AutoAttack
from torch import nn

import robust_cusp
from robust_cusp.runtime.devices import choose_device
from robust_cusp.threats.epsilon import format_eps, parse_eps

IMAGES = 200


@dataclass(frozen=True)
class Case:
    weights: str
    data: str
    norm: str
    eps: str


CASES = [
    Case("cifar10-vnncomp-resnet2b", "cifar10", "linf", "1/255:8/255:1/255"),
    Case("fashion-wongkolter", "fashion", "linf", "0.025:0.2:0.025"),
    Case("mnist-wongkolter", "mnist", "linf", "0.1,0.15"),
    Case("mnist-trades-smallcnn", "mnist", "linf", "0.3"),
    Case("cifar10-vnncomp-resnet2b", "cifar10", "l2", "0.25,0.5,1"),
    Case("mnist-wongkolter", "mnist", "l2", "1,1.5,2"),
]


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


def ours(
    model: nn.Module, images: torch.Tensor, labels: torch.Tensor, case: Case, options: argparse.Namespace
) -> list[int]:
    settings = {"attacks": "worst-case", "norm": case.norm, "effort": options.effort, "device": images.device}
    summary = robust_cusp.sweep(model, (images, labels), case.eps, **settings).summary
    return [round(share * len(labels)) for share in summary["accuracy"][1:]]


def theirs(
    model: nn.Module, images: torch.Tensor, labels: torch.Tensor, case: Case, _: argparse.Namespace
) -> list[int]:
    survivors = []
    for eps in parse_eps(case.eps):
        attack = AutoAttack(model, norm=case.norm.capitalize(), eps=eps, seed=0, device=images.device)
        attacked = attack.run_standard_evaluation(images, labels, batch_size=IMAGES)[0]
        survivors.append(int((model(attacked).argmax(dim=1) == labels).sum()))
    return survivors


def compare(case: Case, options: argparse.Namespace, device: torch.device) -> list[str]:
    images, labels = (part.to(device) for part in reference_models.first_images(getattr(options, case.data), IMAGES))
    survivors, passes, seconds = [], [], []
    for attack in (ours,) if options.ours_only else (ours, theirs):
        model = Counted(reference_models.trained(case.weights, options.weights)).to(device).eval()
        started = time.perf_counter()
        survivors.append(", ".join(map(str, attack(model, images, labels, case, options))))
        seconds.append(time.perf_counter() - started)
        passes.append(model.passes())
    epsilons = [format_eps(eps) for eps in parse_eps(case.eps)]
    grid = ", ".join(epsilons) if len(epsilons) < 4 else f"{epsilons[0]} to {epsilons[-1]}"
    cost = f"{passes[0]:,} / {passes[-1]:,} ({passes[-1] / passes[0]:.0f}×)"
    clock = f"{seconds[0]:.0f} / {seconds[-1]:.0f} ({seconds[-1] / seconds[0]:.0f}×)"
    row = [case.weights, f"{case.norm}: {grid}", survivors[0]]
    row += ["", f"{passes[0]:,}", f"{seconds[0]:.0f}"] if options.ours_only else [survivors[1], cost, clock]
    print(*row, sep=" | ", flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, required=True, help="the folder that holds the four .pt files")
    for name, default in (("mnist", "mnist"), ("fashion", "fashion-mnist"), ("cifar10", "cifar10")):
        parser.add_argument(f"--{name}", default=default, help="as for --data")
    parser.add_argument("--effort", default="standard")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--ours-only", action="store_true", help="skip AutoAttack, which takes nearly all of the time")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    device = choose_device(options.device)
    robust_cusp.sweep  # noqa: B018 (loads the package before any clock starts)
    header = ["Model", "Epsilons", "Our survivors", "AutoAttack's", "Passes, ours / theirs", "Seconds, ours / theirs"]
    print_table(header, [compare(case, options, device) for case in CASES], device)


if __name__ == "__main__":
    main()

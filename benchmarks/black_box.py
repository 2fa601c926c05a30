"""Survivors with labels or scores only, beside ART's HopSkipJump and Square with twice our queries."""

import argparse
import logging
import time
from pathlib import Path

import numpy as np
import torch
from art.attacks.evasion import HopSkipJump, SquareAttack
from art.estimators.classification import BlackBoxClassifierNeuralNetwork
from common import print_table
from reference_models import first_images, trained
from torch import Tensor, nn

import robust_cusp
from robust_cusp.models.views.fast_copy import fold_batch_norms
from robust_cusp.threats.epsilon import format_eps
from robust_cusp.threats.registry import THREATS

EPSILONS = {
    "cifar10-vnncomp-resnet2b": {"linf": 8 / 255, "l2": 0.5},
    "cifar10-plain-cnn": {"linf": 4 / 255, "l2": 0.5},
    "cifar10-resnet20": {"linf": 2 / 255, "l2": 0.25},
}


class Service:
    def __init__(self, network: nn.Module, access: str) -> None:
        self.network, self.access, self.queries = network, access, 0

    @torch.no_grad()
    def scores(self, images: np.ndarray) -> np.ndarray:
        self.queries += len(images)
        batch = torch.as_tensor(images, dtype=torch.float32).contiguous(memory_format=torch.channels_last)
        return self.network(batch).softmax(dim=1).numpy()

    def __call__(self, images: np.ndarray) -> np.ndarray:
        return self.scores(images).argmax(axis=1) if self.access == "labels" else self.scores(images)


def by_art(service: Service, images: Tensor, labels: Tensor, norm: str, eps: float) -> int:
    estimator = BlackBoxClassifierNeuralNetwork(service.scores, images.shape[1:], 10, True, (0.0, 1.0))
    order = {"linf": np.inf, "l2": 2}[norm]
    if service.access == "labels":
        attack = HopSkipJump(estimator, 128, norm=order, max_iter=25, max_eval=1000, verbose=False)
    else:
        attack = SquareAttack(estimator, order, max_iter=1500, eps=eps, batch_size=128, verbose=False)
    np.random.seed(0)
    right = service.network(images).argmax(dim=1) == labels
    found = torch.from_numpy(attack.generate(images[right].numpy(), np.eye(10)[labels[right]]))
    region = THREATS[norm].around(images[right], eps)
    points = (region.project(found), region.extreme(found - region.centre))  # whichever serves it better
    return int(torch.stack([service.network(one).argmax(dim=1) == labels[right] for one in points]).all(dim=0).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, required=True, help="the folder that holds the .pt files")
    parser.add_argument("--cifar10", default="cifar10", help="as for --data")
    parser.add_argument("--images", type=int, default=40)
    parser.add_argument("--models", nargs="+", default=list(EPSILONS))
    parser.add_argument("--access", nargs="+", default=["labels", "scores"])
    options, rows = parser.parse_args(), []
    logging.disable(logging.WARNING)
    images, labels = first_images(options.cifar10, options.images)
    for name in options.models:
        fold_batch_norms(network := trained(name, options.weights), images[:1])
        for access, norm in ((access, norm) for access in options.access for norm in EPSILONS[name]):
            eps, started = EPSILONS[name][norm], time.perf_counter()
            theirs = by_art(peer := Service(network, access), images, labels, norm, eps)
            limit, halfway = peer.queries // (2 * len(labels)), time.perf_counter()
            result = robust_cusp.sweep(own := Service(network, access), (images, labels), eps, norm=norm, queries=limit)
            ours, ended = round(result.summary["accuracy"][1] * len(labels)), time.perf_counter()
            white = robust_cusp.sweep(network, (images, labels), eps, norm=norm, attacks="worst-case").summary
            rows.append([name, access, f"{norm} {format_eps(eps)}", theirs, peer.queries // len(labels), ours])
            rows[-1] += [own.queries // len(labels), round(white["accuracy"][1] * len(labels))]
            print(*rows[-1], f"{halfway - started:.0f} s, {ended - halfway:.0f} s", sep=" | ", flush=True)
    header = ["Model", "Access", "Threat", "ART leaves", "Its queries", "We leave", "Our queries", "With the weights"]
    print_table(header, rows, torch.device("cpu"))


if __name__ == "__main__":
    main()

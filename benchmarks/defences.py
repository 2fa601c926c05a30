"""Survivors of 40 images at 4/255 behind each defence: ours with no hint, an attack by hand, PGD and AutoAttack."""

import argparse
import logging
import warnings
from pathlib import Path

import torch
import torchattacks
from common import print_table
from defended_models import AsModule, Defence, defences
from pyautoattack import AutoAttack
from reference_models import first_images, trained
from torch import Tensor

import robust_cusp

IMAGES, EPS, STEPS, RIVALS = 40, 4 / 255, 30, 3


def by_hand(defence: Defence, images: Tensor, labels: Tensor) -> int:
    """Shrinking steps toward each of the likeliest wrong classes, with the real model asked after each."""
    standing = defence.model(images).argmax(dim=1) == labels
    likely = defence.by_hand(images).scatter(1, labels[:, None], -torch.inf).topk(RIVALS).indices
    for rival in likely.T:
        change = torch.zeros_like(images)
        for length in torch.linspace(EPS, 0, STEPS + 1)[:-1]:
            logits = defence.by_hand(start := (images + change).requires_grad_())
            lead = logits[range(len(labels)), rival] - logits[range(len(labels)), labels]
            change = (change + length * torch.autograd.grad(lead.sum(), start)[0].sign()).clamp(-EPS, EPS)
            change = (images + change).clamp(0, 1) - images
            standing &= defence.model(images + change).argmax(dim=1) == labels
    return int(standing.sum())


def by_peers(defence: Defence, network: torch.nn.Module, images: Tensor, labels: Tensor) -> list[int]:
    # Both raise an error on a model with no gradient, so they are given one of zero.
    model = AsModule(lambda batch: defence.model(batch).float() + 0 * batch.flatten(1)[:, :1], network).eval()
    attacked = [
        torchattacks.PGD(model, EPS, EPS / 8, 20)(images, labels),
        AutoAttack(model, eps=EPS, seed=0, device="cpu").run_standard_evaluation(images, labels, batch_size=IMAGES)[0],
    ]
    right = [model(batch).argmax(dim=1) == labels for batch in (images, *attacked)]
    return [int((right[0] & after).sum()) for after in right[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, required=True, help="the folder that holds cifar10-plain-cnn.pt")
    parser.add_argument("--cifar10", default="cifar10", help="as for --data")
    parser.add_argument("--ours-only", action="store_true", help="skip the peers, which take most of the time")
    options, rows = parser.parse_args(), []
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    network, (images, labels) = trained("cifar10-plain-cnn", options.weights), first_images(options.cifar10, IMAGES)
    for name, defence in defences(network, first_images(options.cifar10, 2000, "train")[0], EPS).items():
        model = AsModule(defence.model, network)
        result = robust_cusp.sweep(model, (images, labels), EPS, attacks="worst-case", device="cpu")
        peers = ["", ""] if options.ours_only else by_peers(defence, network, images, labels)
        rows.append([name, *peers, by_hand(defence, images, labels), round(result.summary["accuracy"][1] * IMAGES)])
        rows[-1] += [f"{sum(result.record['passes'].values()):,}", "no" if result.verdict == "inconclusive" else "yes"]
        print(*rows[-1], sep=" | ", flush=True)
    header = ["Defence", "PGD-20", "AutoAttack", "By hand", "`worst-case`", "Our passes", "Conclusive"]
    print_table(header, rows, torch.device("cpu"))


if __name__ == "__main__":
    main()

"""Attack sweeps beside ART, torchattacks and Foolbox: the same model, images, epsilons and steps, in one run.

A peer that is not installed is left out.
"""

import argparse
import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from unittest import mock

import numpy as np
import torch
from common import matrix_rate, print_table
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from robust_cusp import sweep
from robust_cusp.attacks.gradient import PGD_REACH
from robust_cusp.data.partition import partition
from robust_cusp.data.sources import load_dataset
from robust_cusp.epsilon import parse_eps
from robust_cusp.hardware import choose_device, has_native_bf16, keep_freed_memory
from robust_cusp.training.recipe import Recipe
from robust_cusp.training.store import ModelStore

STEPS = 20
Attack = Callable[[Tensor, Tensor], Tensor]


class Logits(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).requires_grad_()

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images).logits


def with_art(model: nn.Module, images: Tensor, eps: float, steps: int) -> Attack:
    from art.attacks.evasion import FastGradientMethod, ProjectedGradientDescent
    from art.estimators.classification import PyTorchClassifier

    kind = "gpu" if images.is_cuda else "cpu"
    estimator = PyTorchClassifier(
        model, nn.CrossEntropyLoss(), images.shape[1:], 10, clip_values=(0, 1), device_type=kind
    )
    iterative = {"eps_step": PGD_REACH * eps / steps, "max_iter": steps, "num_random_init": 1, "verbose": False}
    build = FastGradientMethod if steps == 1 else partial(ProjectedGradientDescent, **iterative)
    attack = build(estimator, eps=eps, batch_size=len(images))
    return lambda batch, labels: torch.from_numpy(attack.generate(batch.cpu().numpy(), labels.cpu().numpy())).to(batch)


def with_torchattacks(model: nn.Module, images: Tensor, eps: float, steps: int) -> Attack:
    import torchattacks

    return torchattacks.FGSM(model, eps) if steps == 1 else torchattacks.PGD(model, eps, PGD_REACH * eps / steps, steps)


def with_foolbox(model: nn.Module, images: Tensor, eps: float, steps: int) -> Attack:
    import foolbox

    wrapped = foolbox.PyTorchModel(model, (0, 1), device=images.device)
    attack = (
        foolbox.attacks.FGSM() if steps == 1 else foolbox.attacks.LinfPGD(rel_stepsize=PGD_REACH / steps, steps=steps)
    )
    return lambda batch, labels: attack.run(wrapped, batch, labels, epsilon=eps)


PEERS = {"torchattacks": with_torchattacks, "art": with_art, "foolbox": with_foolbox}


@dataclass(frozen=True)
class Job:
    network: nn.Module
    images: Tensor
    labels: Tensor
    epsilons: tuple[float, ...]
    steps: int


def timed(work: Callable[[], list[float]]) -> tuple[float, list[float]]:
    started = time.perf_counter()
    accuracies = work()  # reading them waits for the device
    return time.perf_counter() - started, accuracies


def peer_sweep(peer: str, job: Job, batch_size: int) -> list[float]:
    """Like ours, it skips the images that are wrong when clean, and counts them as wrong."""
    model = Logits(job.network).eval()

    def right(images: Tensor, labels: Tensor) -> Tensor:
        with torch.no_grad():
            return torch.cat([model(batch) for batch in images.split(batch_size)]).argmax(dim=1) == labels

    kept = right(job.images, job.labels)
    images, labels, accuracies = job.images[kept], job.labels[kept], []
    for eps in job.epsilons:
        attack = PEERS[peer](model, images, eps, job.steps)
        attacked = [attack(*batch) for batch in zip(images.split(batch_size), labels.split(batch_size), strict=True)]
        accuracies.append(int(right(torch.cat(attacked), labels).sum()) / len(kept))
    return accuracies


def best_batch_size(peer: str, job: Job) -> int:
    sizes = (256, 1024, 4096) if job.images.is_cuda else (32, 64, 128, 256)
    trial = Job(job.network, job.images[: sizes[-1]], job.labels[: sizes[-1]], job.epsilons[:1], min(job.steps, 2))
    return min(sizes, key=lambda size: min(timed(partial(peer_sweep, peer, trial, size))[0] for _ in range(2)))


def our_sweep(job: Job) -> list[float]:
    attack = {"attacks": "fgsm"} if job.steps == 1 else {"attacks": "pgd", "steps": job.steps}
    result = sweep(job.network, (job.images, job.labels), job.epsilons, device=job.images.device, **attack)
    return result.summary["accuracy"].tolist()[1:]


def gradient_flops(job: Job) -> float:
    with FlopCounterMode(display=False) as counter:
        image = job.images[:1].clone().requires_grad_()
        job.network(image).logits.sum().backward()
    return counter.get_total_flops()


def compare(title: str, job: Job) -> list[list[str]]:
    device, results = job.images.device, {}
    for peer in filter(find_spec, PEERS):
        size = best_batch_size(peer, job)
        results[f"{peer}, batch {size}"] = timed(partial(peer_sweep, peer, job, size))
    fastest = min((seconds for seconds, _ in results.values()), default=float("nan"))
    our_sweep(
        Job(job.network, job.images[:64], job.labels[:64], job.epsilons[:1], min(job.steps, 2))
    )  # as warm as the peers
    rates = {"robust-cusp": matrix_rate(device, torch.bfloat16 if has_native_bf16(device) else torch.float32)}
    results["robust-cusp"] = timed(partial(our_sweep, job))
    if job.steps > 1 and has_native_bf16(device):
        with mock.patch("robust_cusp.models.fast.has_native_bf16", return_value=False):
            results["robust-cusp, float32 only"] = timed(partial(our_sweep, job))
        rates["robust-cusp, float32 only"] = matrix_rate(device, torch.float32)
    attacked = int((job.network(job.images).prediction == job.labels).sum())
    flops = gradient_flops(job) * attacked * job.steps * len(job.epsilons)
    rows = []
    for name, (seconds, accuracies) in results.items():
        share = f"{flops / seconds / rates[name]:.0%}" if name in rates and job.steps > 1 else ""
        rows.append(
            [
                title,
                name,
                f"{seconds:.1f}",
                f"{fastest / seconds:.2f}",
                share,
                ", ".join(f"{100 * a:.1f}" for a in accuracies),
            ]
        )
        print(*rows[-1], sep=" | ", flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--images", type=int, nargs="+", default=[500, 100], help="for PGD at each width")
    parser.add_argument(
        "--epochs", type=int, nargs="+", default=[5, 1], help="of training on the sample, at each width"
    )
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    keep_freed_memory()  # as the command line does; the peers gain from it too
    np.random.seed(0)
    torch.manual_seed(0)
    device, data, rows = choose_device(options.device), partition(load_dataset(None)), []
    images, labels = torch.from_numpy(data.test.images()).to(device), torch.from_numpy(data.test.labels).to(device)
    for width, count, epochs in zip(options.widths, options.images, options.epochs, strict=True):
        network = (
            ModelStore(device)
            .trained(Recipe(width=width, epochs=epochs), data)
            .network.to(device)
            .requires_grad_(False)
        )
        many = torch.arange(count, device=device) % len(labels)
        rows += compare(
            f"PGD-{STEPS}, width {width}, {count} images",
            Job(network, images[many], labels[many], parse_eps("0.01:0.08", 4), STEPS),
        )
        if width == options.widths[0]:
            rows += compare(
                f"FGSM, width {width}, {len(labels)} images", Job(network, images, labels, parse_eps("0.01:0.3"), 1)
            )
    print_table(
        ["Work", "Tool", "Seconds", "Times the fastest peer", "Of the matrix rate", "Accuracy, %"], rows, device
    )


if __name__ == "__main__":
    main()

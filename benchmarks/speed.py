"""Attack sweeps beside ART, torchattacks and Foolbox: the same model, images, epsilons and steps, in one run.

A peer that is not installed is left out.
"""

import argparse
import copy
import math
import pkgutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from statistics import fmean
from unittest import mock

import numpy as np
import torch
from common import matrix_rate, print_table
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from robust_cusp import sweep
from robust_cusp.attacks.gradient.pgd import PGD_REACH
from robust_cusp.data.partition import partition
from robust_cusp.data.sources import load_dataset
from robust_cusp.models.networks.recipe import Recipe
from robust_cusp.runtime.devices import choose_device, has_native_bf16
from robust_cusp.threats.epsilon import parse_eps
from robust_cusp.training.store import ModelStore

STEPS = 20
OURS = "robust-cusp"
STAGES = {
    "self-checks": "robust_cusp.evaluation.engine.planning.diagnose",
    "steps": "robust_cusp.attacks.gradient.pgd.pgd",
    "more steps for near misses": "robust_cusp.evaluation.engine.single_attacks.annealed",
}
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


@contextmanager
def stage_clock() -> Iterator[Counter[str]]:
    """Seconds in each of `STAGES`."""
    seconds: Counter[str] = Counter()

    def clocked(stage: str, function: Callable) -> Callable:
        def call(*arguments: object) -> object:
            started = time.perf_counter()
            result = function(*arguments)
            seconds[stage] += time.perf_counter() - started
            return result

        return call

    with ExitStack() as patches:
        for stage, name in STAGES.items():
            patches.enter_context(mock.patch(name, clocked(stage, pkgutil.resolve_name(name))))
        yield seconds


def compare(title: str, job: Job, peers: list[str], rounds: int) -> list[list[str]]:
    device, sweeps = job.images.device, {}
    for peer in filter(find_spec, peers):
        size = best_batch_size(peer, job)
        sweeps[f"{peer}, batch {size}"] = partial(peer_sweep, peer, job, size)
    our_sweep(replace(job, images=job.images[:8], labels=job.labels[:8], steps=1))  # as warm as the peers
    runs = {name: [timed(work)] for name, work in sweeps.items()}
    rival = min(runs, key=lambda name: runs[name][0][0], default=None)
    with stage_clock() as stages:
        runs[OURS] = [timed(partial(our_sweep, job))]
        # Taking turns keeps a busy minute of the machine from deciding the ratio.
        for _ in range(rounds - 1 if rival else 0):
            runs[rival].append(timed(sweeps[rival]))
            runs[OURS].append(timed(partial(our_sweep, job)))
    rates = {OURS: matrix_rate(device, torch.bfloat16 if has_native_bf16(device) else torch.float32)}
    if job.steps > 1 and has_native_bf16(device):
        with mock.patch("robust_cusp.models.views.fast_copy.has_native_bf16", return_value=False):
            runs[f"{OURS}, float32 only"] = [timed(partial(our_sweep, job))]
        rates[f"{OURS}, float32 only"] = matrix_rate(device, torch.float32)

    means = {name: fmean(seconds for seconds, _ in results) for name, results in runs.items()}
    attacked = int((job.network(job.images).prediction == job.labels).sum())
    flops = gradient_flops(job) * attacked * job.steps * len(job.epsilons)
    rows = []
    for name, seconds in means.items():
        share = f"{flops / seconds / rates[name]:.0%}" if name in rates and job.steps > 1 else ""
        accuracies = ", ".join(f"{100 * accuracy:.1f}" for accuracy in runs[name][0][1])
        rows.append([title, name, f"{seconds:.1f}", f"{means.get(rival, math.nan) / seconds:.2f}", share, accuracies])
        print(*rows[-1], sep=" | ", flush=True)
    ours = means[OURS] * len(runs[OURS])
    print("Our time:", ", ".join(f"{stage} {seconds / ours:.0%}" for stage, seconds in stages.items()), flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--images", type=int, nargs="+", default=[500, 256], help="for PGD at each width")
    parser.add_argument(
        "--epochs", type=int, nargs="+", default=[2, 1], help="of training on the sample, at each width"
    )
    parser.add_argument("--attacks", nargs="+", choices=["pgd", "fgsm"], default=["pgd", "fgsm"])
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=1, help="for us and the fastest peer; the mean is reported")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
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
        jobs = {}
        if "pgd" in options.attacks:
            job = Job(network, images[many], labels[many], parse_eps("0.01:0.08", 4), STEPS)
            jobs[f"PGD-{STEPS}, width {width}, {count} images"] = job
        if "fgsm" in options.attacks and width == options.widths[0]:
            jobs[f"FGSM, width {width}, {len(labels)} images"] = Job(network, images, labels, parse_eps("0.01:0.3"), 1)
        for title, job in jobs.items():
            rows += compare(title, job, options.peers, options.rounds)
    print_table(
        ["Work", "Tool", "Seconds", "Times the fastest peer", "Of the matrix rate", "Accuracy, %"], rows, device
    )


if __name__ == "__main__":
    main()

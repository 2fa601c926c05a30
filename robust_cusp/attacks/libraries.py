"""ART, torchattacks and AutoAttack as back ends, with sound settings in place of their defaults."""

import inspect
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robust_cusp.attacks.gradient.pgd import PGD_REACH
from robust_cusp.attacks.task import Task
from robust_cusp.errors import InputError, first_line, unknown_name
from robust_cusp.models.views.as_module import Logits
from robust_cusp.models.views.view import View
from robust_cusp.runtime.devices import is_device_fault, private_randomness
from robust_cusp.threats.region import Region

_MODULES = {"art": "art.attacks.evasion", "torchattacks": "torchattacks", "autoattack": "pyautoattack"}
_ONE_STEP = {"FastGradientMethod", "FFGSM"}
# Sound values that do not depend on the run. ART's own are for speed in its examples, torchattacks' for CIFAR-10.
_SETTINGS: dict[str, dict[str, Any]] = {
    "art:AutoProjectedGradientDescent": {"max_iter": 100, "nb_random_init": 1},
    "art:AutoConjugateGradient": {"max_iter": 100, "nb_random_init": 1},
    "art:SquareAttack": {"max_iter": 5000},
    "art:ProjectedGradientDescent": {"num_random_init": 1},
    "art:DeepFool": {"max_iter": 100, "epsilon": 0.02},
    "art:CarliniL2Method": {"max_iter": 50},
    "art:HopSkipJump": {"max_iter": 20, "max_eval": 1000},
    **{f"torchattacks:{name}": {"steps": 100} for name in ("APGD", "APGDT", "CW", "DeepFool")},
    "torchattacks:FAB": {"steps": 100, "multi_targeted": True},
}
_FIXED_BY_THE_RUN = {"eps", "norm", "targeted", "model", "estimator", "classifier", "device", "self"}


class LibraryAttack:
    def __init__(self, name: str, steps: int, settings: Mapping[str, Any]) -> None:
        self.name, self.steps, self.settings = name, steps, settings
        self.library, _, self.class_name = name.partition(":")
        try:
            with _state_restored():
                self.attack_class = getattr(import_module(_MODULES[self.library]), self.class_name or "AutoAttack")
        except ImportError as error:
            raise InputError(
                f"{name} needs a library that is missing ({first_line(error)}). "
                "Install it with: pip install "
                f"{_MODULES[self.library].replace('art.attacks.evasion', 'adversarial-robustness-toolbox')}"
            ) from error
        self.parameters = set(inspect.signature(self.attack_class.__init__).parameters)
        for key in settings.keys() - (self.parameters - _FIXED_BY_THE_RUN):
            raise unknown_name(f"setting of {name}", key, sorted(self.parameters - _FIXED_BY_THE_RUN))

    @property
    def needs_eps(self) -> bool:
        """A minimum-norm attack does not, so one run serves the whole sweep."""
        return "eps" in self.parameters

    def __call__(self, view: View, region: Region, norm: str, labels: Tensor, seed: int) -> Tensor:
        absent, eps = view.model.absent, float(region.eps[0])
        logits = Logits(view) if absent is None else Logits(view, ~absent)
        with torch.no_grad():
            classes = logits(region.centre[:1]).shape[1]
        if absent is not None:
            labels = labels - absent.cumsum(dim=0)[labels]
        call = {"art": self._art, "torchattacks": self._torchattacks, "autoattack": self._autoattack}[self.library]
        while True:
            batch_size = min(view.model.batch_size(region.centre), len(region))
            settings = self._settings(norm, eps, classes, seed % 2**31, batch_size)
            try:
                with _state_restored(), private_randomness(seed, labels.device), torch.enable_grad():
                    return call(logits, region.centre.clone(), labels, classes, batch_size, settings).to(labels.device)
            except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
                if isinstance(error, RuntimeError) and is_device_fault(error):
                    view.model.batch.halve(error, batch_size)
                    continue
                raise InputError(
                    f"{self.name} failed ({first_line(error)}). Check its settings, or use our own worst-case attack."
                ) from error

    def _settings(self, norm: str, eps: float, classes: int, seed: int, batch_size: int) -> dict[str, Any]:
        given = _SETTINGS.get(self.name, {}) | dict(self.settings)
        steps = given.get("max_iter", given.get("steps", self.steps))
        step = eps * (
            1 if self.class_name in _ONE_STEP else 2 if self.class_name.startswith("Auto") else PGD_REACH / steps
        )
        norms = {"linf": np.inf, "l2": 2} if self.library == "art" else {"linf": "Linf", "l2": "L2"}
        offered = {"eps": eps, "norm": norms[norm], "eps_step": step, "alpha": step, "max_iter": steps, "steps": steps}
        offered |= {"n_classes": min(classes, 10), "seed": seed, "batch_size": batch_size}
        offered |= {"verbose": False, "targeted": False}
        settings = {key: value for key, value in offered.items() if key in self.parameters} | given
        return settings | ({"batch_size": min(given["batch_size"], batch_size)} if "batch_size" in given else {})

    def _art(self, logits: nn.Module, images: Tensor, labels: Tensor, classes: int, _: int, settings: dict) -> Tensor:
        from art.estimators.classification import PyTorchClassifier

        estimator = PyTorchClassifier(
            logits,
            nn.CrossEntropyLoss(),
            tuple(images.shape[1:]),
            classes,
            clip_values=(0.0, 1.0),
            device_type="gpu" if images.is_cuda else "cpu",
        )
        one_hot = nn.functional.one_hot(labels, classes).float().cpu().numpy()
        return torch.from_numpy(self.attack_class(estimator, **settings).generate(images.cpu().numpy(), one_hot))

    def _torchattacks(
        self, logits: nn.Module, images: Tensor, labels: Tensor, _: int, size: int, settings: dict
    ) -> Tensor:
        attack = self.attack_class(logits, **settings)
        return torch.cat([attack(*batch) for batch in zip(images.split(size), labels.split(size), strict=True)])

    def _autoattack(
        self, logits: nn.Module, images: Tensor, labels: Tensor, classes: int, size: int, settings: dict
    ) -> Tensor:
        attack = self.attack_class(logits, device=images.device, **settings)
        attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = min(9, classes - 1)
        if classes < 4:  # too few for the targeted DLR loss
            attack.attacks_to_run = [name for name in attack.attacks_to_run if name != "apgd-t"]
        return attack.run_standard_evaluation(images, labels, batch_size=size)[0]


def run(task: Task, region: Region) -> Tensor:
    attack = LibraryAttack(task.name, task.steps, task.settings)
    work = partial(attack, task.diagnosis.unrepaired, region, task.threat.name, task.labels, task.seed)
    return work() if attack.needs_eps else region.project(task.once(task.name, work))


@contextmanager
def _state_restored() -> Iterator[None]:
    """pyautoattack clears the trace function that debuggers use, and ART's import reconfigures logging."""
    trace, quiet_before = sys.gettrace(), logging.root.manager.disable
    loggers = [logger for logger in logging.root.manager.loggerDict.values() if isinstance(logger, logging.Logger)]
    before = [(logger, logger.disabled, logger.level, list(logger.handlers)) for logger in (logging.root, *loggers)]
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(quiet_before)
        for logger, disabled, level, handlers in before:
            logger.disabled, logger.handlers = disabled, handlers
            logger.setLevel(level)
        sys.settrace(trace)

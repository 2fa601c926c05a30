"""Fine-tuning a user's model, whatever its head returns in each mode, and however it is pruned."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import prune
from toys import linear, write_user_files

from robust_cusp import InputError
from robust_cusp.data.in_memory import read_python_data
from robust_cusp.data.options import DataOptions
from robust_cusp.models.inspection import reading_logits
from robust_cusp.models.model import Model
from robust_cusp.models.networks.recipe import Recipe
from robust_cusp.runtime.context import NoJournal, Runtime
from robust_cusp.runtime.processes import SOLO
from robust_cusp.runtime.progress import silent
from robust_cusp.training.adversarial import Adversary
from robust_cusp.training.batches import ResidentData
from robust_cusp.training.fine_tuning import fine_tune
from robust_cusp.training.loop import Trainer
from robust_cusp.training.start import initial_network

CPU = torch.device("cpu")
_, IMAGES, LABELS = linear(classes=4, count=32)
SPLIT = read_python_data((IMAGES, LABELS), DataOptions())


class TwoModes(nn.Module):
    def __init__(self, in_training, in_eval):
        super().__init__()
        self.layers, self.in_training, self.in_eval = linear(classes=4)[0], in_training, in_eval

    def forward(self, images):
        return (self.in_training if self.training else self.in_eval)(self.layers(images))


def tuned(module, output=None):
    model = reading_logits(Model.of(module, CPU).with_output(output, IMAGES), IMAGES, "net")[0]
    recipe = Recipe("plain", epochs=1, batch_size=8, shift=0, adversarial_eps=0.02)
    return fine_tune(
        model, module, SPLIT, SPLIT[:4], recipe, Adversary(1), Runtime(CPU, None, SOLO, silent, NoJournal())
    )


def logits(z):
    return z


def probabilities(z):
    return z.softmax(dim=1)


@cache
def with_logits_in_both_modes():
    return tuned(TwoModes(logits, logits)).state["layers.1.weight"]


@pytest.mark.parametrize(
    ("in_training", "in_eval", "output"),
    [
        (logits, probabilities, None),
        (probabilities, logits, None),
        (logits, lambda z: (probabilities(z), z), None),
        (logits, lambda z: {"scores": probabilities(z), "sums": z.cumsum(1)}, "scores"),
        (lambda z: (z, z.roll(1, 1)), lambda z: (probabilities(z), z), "1"),
        (lambda z: (z.roll(1, 1), z), logits, None),
        (lambda z: {"features": z.repeat(1, 2), "aux": -z, "main": z}, probabilities, None),
    ],
)
def test_a_head_trains_as_one_that_gives_logits_in_both_modes(in_training, in_eval, output):
    found, wanted = tuned(TwoModes(in_training, in_eval), output).state["layers.1.weight"], with_logits_in_both_modes()
    moved = (wanted - linear(classes=4)[0][1].weight).abs().mean()
    assert (found - wanted).abs().mean() < moved / 100


def test_a_head_that_gives_no_classes_in_training_is_refused():
    with pytest.raises(InputError, match="In training mode the model returns no scores for its 4 classes"):
        tuned(TwoModes(lambda z: z.repeat(1, 2), logits))


@pytest.mark.parametrize("made_permanent", [True, False])
def test_what_is_pruned_stays_zero_and_all_else_learns(made_permanent):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(64, 4)
    convolution, norm, _, _, last = module = nn.Sequential(*layers)
    nn.init.zeros_(last.bias)
    prune.ln_structured(convolution, "weight", amount=1, n=1, dim=0)
    prune.custom_from_mask(norm, "weight", torch.tensor([1, 1, 0, 1]))
    prune.l1_unstructured(last, "weight", amount=0.5)
    zeros = {layer: layer.weight == 0 for layer in (convolution, norm, last)}
    before = last.weight.detach().clone()
    for layer in zeros if made_permanent else ():
        prune.remove(layer, "weight")
    module.load_state_dict(tuned(module).state)
    module(IMAGES)
    assert all(torch.equal(layer.weight == 0, is_zero) for layer, is_zero in zeros.items())
    assert torch.equal(last.weight == before, zeros[last]) and last.bias.all()


@pytest.mark.usefixtures("no_figures", "short_random_search")
def test_harden_writes_the_zeros_and_says_so(cli, tmp_path):
    (model, _, _), options = write_user_files(tmp_path, classes=4, count=48)
    model[1].weight.data[:, :3] = 0
    torch.save(model.state_dict(), "net.pt")
    quick = ["--eps", 0.01, "--epochs", 1, "--effort", "quick", "--min-clean-accuracy", 0]
    assert cli("harden", *options, *quick, "--out", "run")[0] == 0
    assert torch.equal(load_file("run/weights.safetensors")["1.weight"] == 0, model[1].weight == 0)
    assert "12 weight(s)" in json.loads((tmp_path / "run/run.json").read_text())["models"][1]["notes"][-1]


def test_a_step_that_runs_out_of_memory_leaves_no_gradients_for_the_next(monkeypatch):
    """As when a CUDA capture fails after the backward pass, and the step is then launched plainly."""
    recipe = Recipe("plain", width=4, epochs=1)
    trainer = Trainer(initial_network(recipe, SPLIT), ResidentData(SPLIT, CPU), recipe)

    def out_of_memory():
        assert all(weight.grad is not None for weight in trainer.weights)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(trainer.optimisers[0], "step", out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train_epoch()
    assert np.all([weight.grad is None for weight in trainer.weights])

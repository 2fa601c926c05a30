"""The model that is judged is the one that the user runs, and their object ends as it began."""

import copy
import threading
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from toys import Apply, accuracy, finding_ids, linear, right, survives

import robust_cusp
from robust_cusp import InputError

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("short_random_search", "short_adaptive")]
EPS = 0.04


def attacked(model, toy, **options):
    return robust_cusp.sweep(model, toy[1:], EPS, **{"attacks": "worst-case", "effort": "quick"} | options)


def is_exact(result, toy):
    return (right(result, "worst-case", EPS) == survives(*toy, EPS)).all()


def state_of(model):
    layers = [
        (
            id(layer),
            layer.training,
            {
                name: copy.copy(value) if isinstance(value, dict | list) else id(value)
                for name, value in vars(layer).items()
                if name[0] != "_"
            },
        )
        for layer in model.modules()
    ]
    tensors = [*model.parameters(), *model.buffers()]
    return layers, [(tensor.data_ptr(), tensor.dtype, tensor.requires_grad, tensor.tolist()) for tensor in tensors]


class Around(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, images):
        return self.inner(images)


class CachesOnEval(Around):
    """Its cache is stale until eval() is called again."""

    def __init__(self, inner):
        super().__init__(inner)
        self.ready = torch.zeros_like(inner[1].weight)

    def train(self, mode=True):
        self.ready = None if mode else self.inner[1].weight.clone()
        super().train(mode)  # and returns nothing, as many do

    def forward(self, images):
        return functional.linear(images.flatten(1), self.ready, self.inner[1].bias)


class Hooked(Around):
    def __init__(self, inner):
        super().__init__(inner)
        self.caught = caught = []
        inner[1].register_forward_hook(lambda layer, inputs, output: caught.append(output))

    def forward(self, images):
        self.inner(images)
        del self.caught[:-1]
        return self.caught[0]


class Locked(Around):
    def __init__(self, inner):
        super().__init__(inner)
        self.lock, self.calls = threading.Lock(), 0
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, images):
        with self.lock:
            self.calls += 1
            self.seen += len(images)
            return self.inner(images)


class Flagged(Around):
    def forward(self, images):
        with torch.backends.cudnn.flags(enabled=False):
            assert not torch.backends.cuda.matmul.allow_tf32
            return self.inner(images)


DRESSES = {
    "cache": CachesOnEval,
    "hook": Hooked,
    "lock": Locked,
    "cudnn flags": Flagged,
    "double": lambda inner: nn.Sequential(Apply(torch.Tensor.double), inner.double()),
    "weight norm": lambda inner: nn.Sequential(inner[0], nn.utils.weight_norm(inner[1])),
    "script": lambda inner: torch.jit.script(nn.Sequential(inner, nn.Dropout(0.5)).train()),
    "trace": lambda inner: torch.jit.trace(inner, torch.rand(2, 1, 6, 6)),
    "one image": lambda inner: nn.Sequential(Apply(lambda images: images.view(1, 36)), inner),
    "one image, squeezed": lambda inner: nn.Sequential(Apply(lambda images: images.view(36)), inner[1]),
}


@pytest.mark.parametrize("name", DRESSES)
def test_a_module_is_judged_as_it_runs_and_left_as_it_was(name):
    toy = linear(count=12)
    model = DRESSES[name](copy.deepcopy(toy[0]))
    before, result = state_of(model), attacked(model, toy)
    assert is_exact(result, toy) and result.verdict == "ungated"
    assert state_of(model) == before


@pytest.mark.parametrize(
    "freeze",
    [
        lambda model, images: torch.jit.freeze(torch.jit.script(model.eval())),
        lambda model, images: torch.export.export(model, (images[:1],)).module(),
    ],
)
def test_programs_without_modes_work(freeze):
    toy = linear(count=8)
    assert is_exact(attacked(freeze(*toy[:2]), toy), toy)


def test_a_module_is_left_as_it_was_after_an_error_and_when_models_share_it():
    toy = linear(count=20)
    model, before = toy[0], state_of(toy[0])
    with pytest.raises(InputError):
        attacked(model, (model, toy[1][..., :5], toy[2]))
    result = attacked({"bare": model, "wrapped": Around(model)}, toy)
    assert state_of(model) == before and accuracy(result, "worst-case").tolist() == [survives(*toy, EPS).mean()] * 2


class Sealed(dict):
    def update(self, *_):
        raise TypeError("read-only")


class Hoards(Around):
    def __init__(self, inner):
        super().__init__(inner)
        self.helper, self.recent, self.log = SimpleNamespace(weight=None), deque(maxlen=2), {"sizes": []}
        self.counts, self.settings = np.zeros(1), Sealed(a=1)

    def forward(self, images):
        self.helper.weight = self.inner[1].weight if self.helper.weight is None else self.helper.weight
        self.recent.append(1), self.log["sizes"].append(len(images))
        self.counts += 1
        return functional.linear(images.flatten(1), self.helper.weight, self.inner[1].bias)


def test_state_further_down_is_put_back_too():
    toy = linear(count=8)
    assert is_exact(attacked(model := Hoards(toy[0]), toy), toy)
    assert (model.helper.weight, len(model.recent), model.log, model.counts[0]) == (None, 0, {"sizes": []}, 0)
    assert model.settings == {"a": 1}


class MonteCarlo(Around):
    def __init__(self, inner):
        super().__init__(inner)
        self.dropout = nn.Dropout(0.02)

    def train(self, mode=True):
        super().train(mode)
        self.dropout.train()
        return self

    def forward(self, images):
        draws = torch.stack([self.inner(0.5 + self.dropout(images - 0.5)) for _ in range(4)])
        return {"logits": draws.mean(dim=0), "variance": draws.var(dim=0).sum(dim=1)}


def test_dropout_that_eval_keeps_on_stays_on_and_a_score_can_read_the_raw_output():
    toy = linear(count=12)
    model, scores = MonteCarlo(toy[0]).eval(), {"variance": lambda output: output.raw["variance"]}
    result = attacked(model, toy, attacks="fgsm", scores=scores)
    truth = torch.stack([model(toy[1])["variance"] for _ in range(200)]).mean().item()
    assert result.samples.query("attack == 'clean'")["variance"].mean() == pytest.approx(truth, rel=0.3)


def test_dropout_that_eval_turns_off_is_mentioned():
    toy = linear(count=12)
    model = nn.Sequential(nn.Dropout(0.1), toy[0]).eval()
    assert "inputs" not in finding_ids(attacked(model, toy))
    model[0].train()
    assert "eval() turns off" in repr(attacked(model, toy))


def test_dynamic_int8_is_judged_one_image_at_a_time():
    toy = linear(count=12)
    images, model = (
        toy[1] * torch.linspace(0.7, 1, 12).view(-1, 1, 1, 1),
        torch.ao.quantization.quantize_dynamic(toy[0]),
    )
    alone = torch.cat([model(image[None]) for image in images])
    assert not torch.equal(alone, model(images))
    result = robust_cusp.sweep(
        model, (images, alone.argmax(dim=1)), 0, attacks="fgsm", scores={"z": lambda o: o.logits[:, 0]}
    )
    assert result.samples.query("attack == 'clean'")["z"].tolist() == alone[:, 0].tolist()


class Remembers(Around):
    def __init__(self, inner, remember):
        super().__init__(inner)
        self.remember, self.memory = remember, 0

    def forward(self, images):
        logits = self.inner(images) + self.memory
        self.memory = self.remember(logits)
        return logits


@pytest.mark.parametrize("remember", [lambda z: z / 2, lambda z: z.detach().mean(dim=0) / 2, torch.zeros_like])
def test_state_between_calls_is_named(remember):
    with pytest.raises(InputError, match="keeps state between calls"):
        attacked(Remembers(linear()[0], remember), linear())


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_the_callers_matmul_precision_is_no_obstacle_and_is_kept(precision):
    toy = linear(count=12)
    torch.set_float32_matmul_precision(precision)
    try:
        assert is_exact(attacked(Flagged(toy[0]), toy), toy)
        assert torch.get_float32_matmul_precision() == precision and torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


def test_several_heads_are_stated_picked_or_refused():
    toy = linear()

    def with_heads(heads):
        return nn.Sequential(toy[0], Apply(heads))

    def rival(logits):
        return logits + 2 * torch.arange(10).remainder(2)

    assert "read from 0" in repr(attacked(with_heads(lambda z: (z, z.softmax(dim=1), -z, z[:, :3])), toy))
    assert is_exact(attacked(with_heads(lambda z: {"aux": rival(z), "logits": z}), toy), toy)
    assert is_exact(attacked(with_heads(lambda z: {"loss": z.sum(), "out": z}), toy), toy)
    for heads, key in ((lambda z: (rival(z), z), 1), (lambda z: {"a": rival(z), "b": [z]}, "b.0")):
        with pytest.raises(InputError, match="with --output"):
            attacked(with_heads(heads), toy)
        assert is_exact(attacked(with_heads(heads), toy, output=key), toy)
    with pytest.raises(InputError, match="--output 1"):
        attacked(with_heads(lambda z: (z.repeat(1, 2).sin(), z)), toy)
    with pytest.raises(InputError, match="Choose from: 0, 1"):
        attacked(with_heads(lambda z: (z, z)), toy, output="main")


IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)


@pytest.mark.parametrize(
    ("expects", "labels", "said", "cure"),
    [
        (lambda x: x.flip(1), lambda y: y, "give --bgr", {"bgr": True}),
        (lambda x: (x * IMAGENET[1] + IMAGENET[0]) * 8 - 3.5, lambda y: y, "give --mean", None),
        (lambda x: x / 255, lambda y: y, "--mean 0 --std 1/255", {"mean": 0, "std": "1/255"}),
        (lambda x: 1 - x, lambda y: y, "invert", None),
        (lambda x: x, lambda y: y + 1, "count from 1", None),
        (lambda x: x, lambda y: (y + 1).clamp_max(9), "one lower", None),
        (lambda x: x, lambda y: (3 * y) % 10, "another order", None),
    ],
)
def test_the_mistake_behind_a_low_accuracy_is_found_by_trying_it(expects, labels, said, cure):
    toy = linear(count=200, shape=(3, 4, 4))
    model = nn.Sequential(Apply(expects), toy[0])
    with pytest.raises(InputError, match=said):
        attacked(model, (model, toy[1], labels(toy[2])))
    assert cure is None or is_exact(attacked(model, toy, **cure), toy)


def test_a_needless_resize_is_found_and_a_model_that_is_merely_weak_is_let_through():
    toy = linear(count=200)
    any_size = nn.Sequential(Apply(lambda x: x[..., :6, :6]), toy[0])
    with pytest.raises(InputError, match=r"resized to 24.*give --resize none"):
        attacked(any_size, toy, resize=24)
    noisy = toy[2].where(
        torch.arange(200) % 3 > 0, torch.randint(10, (200,), generator=torch.Generator().manual_seed(0))
    )
    assert 0.5 < accuracy(attacked(toy[0], (*toy[:2], noisy), attacks="fgsm"), "clean")[0] < 0.7


@pytest.mark.parametrize(
    ("model", "said"),
    [
        (linear(shape=(1, 7, 7))[0], "--resize 7"),
        (nn.Sequential(nn.Linear(1, 10), Apply(lambda x: x.mean(dim=(1, 2))), nn.Linear(10, 10)), "channels last"),
        (nn.Linear(36, 10), "flatten"),
        (nn.Sequential(Apply(lambda x: x.view(4, 36)), linear()[0]), "only batches of 4"),
        (Apply(lambda x: x.no_such_method()), r"no_such_method.*test_users_modules.py, line \d+\. No usual size"),
    ],
)
def test_a_model_that_cannot_take_the_images_is_told_why(model, said):
    with pytest.raises(InputError, match=said) as refused:
        attacked(model, linear())
    assert ("--resize" in str(refused.value)) == ("--resize" in said)


def test_python_options_mean_what_they_do_on_the_command_line():
    toy = linear(count=20, shape=(3, 5, 3))
    typed = {"layout": "NCHW", "samples": "all", "norm": "Linf", "effort": "Quick", "resize": "none", "seed": "1"}
    result = attacked(*[toy[0], toy], classes=",".join("abcdefghij"), **typed)
    assert is_exact(result, toy) and result.record["models"][0]["class_names"] == list("abcdefghij")
    assert is_exact(attacked(toy[0], toy, layout="nchw", seed=np.int64(2), fail_under=np.float32(0.1)), toy)
    for option in ({"evidence": 3}, {"layout": "chw"}, {"samples": 0.5}, {"resize": -1}, {"batch_size": 0}):
        with pytest.raises(InputError, match=next(iter(option)).replace("_", "-")):
            attacked(toy[0], toy, **option)

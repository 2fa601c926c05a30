"""Defences that add no robustness are seen through unasked, and a repair that falls short gives no pass."""

import copy

import numpy as np
import pytest
import torch
from pretend_gpu import pretend_gpu
from test_detector_verdicts import HOLDING, unflagged, watched
from test_verdicts import MASKED, Fussy, after, before, gated, one_hot
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torchvision.models.resnet import BasicBlock
from toys import Apply, affine, check_of, linear, right, small_cnn, survives, worst_lead

import robust_cusp
from robust_cusp.models.model import Model
from robust_cusp.models.views.repairs.replayed import Replayed, looks_plain
from robust_cusp.models.views.repairs.taps import Heads

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("short_random_search")]
EPS = (5 / 255, 15 / 255)


def through_bytes(images):
    stored = (images.detach().numpy() * 255).round().astype(np.uint8).transpose(0, 2, 3, 1)
    return torch.stack([torch.from_numpy(picture.copy()) for picture in stored]).permute(0, 3, 1, 2) / 255


def into_a_buffer(images):
    buffer = torch.zeros_like(images)
    for row, image in enumerate(images):
        buffer[row] = torch.tensor(image.tolist())
    return buffer.mul_(2).sub_(1).div_(2).add_(0.5)


def head_in_numpy(toy):
    weight, bias = affine(toy[0])
    return Apply(
        lambda x: torch.from_numpy((2 * x.flatten(1) - 1).detach().numpy() @ weight.T / 2 + weight.sum(1) / 2 + bias)
    )


def mirrored_in_numpy(toy):
    return before(toy, lambda x: torch.from_numpy(x.detach().numpy()[..., ::-1].copy()).flip(3))


def scripted(toy):
    return torch.jit.trace(after(toy, lambda z: (z.detach() * 100).round()), toy[1], check_trace=False)


CURED = {
    **{name: (build, "") for name, (build, _) in MASKED.items() if name not in ("heavy noise", "step away")},
    "no_grad": (lambda toy: Apply(torch.no_grad()(toy[0])), "switched off"),
    "inference mode": (lambda toy: Apply(torch.inference_mode()(toy[0])), "switched off"),
    "bytes in NumPy": (lambda toy: before(toy, through_bytes), "leave torch, as for NumPy or Pillow (test_repairs.py"),
    "a buffer": (lambda toy: before(toy, into_a_buffer), "leave torch"),
    "mirrored in NumPy": (mirrored_in_numpy, "leave torch"),
    "one call for each picture": (
        lambda toy: Apply(lambda x: torch.cat([toy[0](through_bytes(one)) for one in x.split(1)])),
        "",
    ),
    "a table": (lambda toy: before(toy, lambda x: torch.linspace(0, 1, 256)[(x * 255).round().long()]), "no gradient"),
    "a thermometer": (
        lambda toy: before(toy, lambda x: (x[..., None] > torch.arange(0.5, 255) / 255).float().mean(-1)),
        "",
    ),
    "a failing backward": (lambda toy: before(toy, lambda x: Fussy.apply(x, True)), "redefined"),
    "labels": (lambda toy: after(toy, lambda z: z.argmax(dim=1)), "logits are reworked"),
    "one-hot": (lambda toy: after(toy, one_hot), "logits are reworked"),
    "copies in one batch": (
        lambda toy: Apply(lambda x: one_hot(toy[0](x.repeat_interleave(3, 0))).view(-1, 3, 10).sum(1)),
        "",
    ),
    "a loop over the batch": (lambda toy: Apply(lambda x: torch.cat([one_hot(toy[0](one)) for one in x.split(1)])), ""),
    "a head in NumPy": (head_in_numpy, "read-out"),
    "TorchScript": (scripted, "logits are reworked"),
}


@pytest.mark.parametrize("name", CURED)
def test_a_cured_model_gets_the_closed_form_and_a_conclusive_verdict(name):
    toy, (build, words) = linear(count=30), CURED[name]
    result = gated(build(toy), toy, eps=EPS)
    assert result.passed and words in check_of(result, "repaired-gradient")["seen"]
    for eps in EPS:
        clear = np.abs(worst_lead(*toy, eps)) > 0.2 * (name in ("int8", "votes", "coarse ripple"))
        assert clear.mean() > 0.7 and (right(result, "worst-case", eps) == survives(*toy, eps))[clear].all()


@pytest.mark.parametrize("share", [0.3, 1.0])
@pytest.mark.parametrize("change", [lambda z: z, one_hot])
def test_a_part_that_no_repair_reaches_gives_the_closed_form_or_no_pass(share, change):
    toy = linear(classes=3, count=30)
    hidden, seen = affine(linear(classes=3, seed=1)[0])[0] * share, copy.deepcopy(toy[0])
    seen[1].weight.data -= torch.from_numpy(hidden).float()
    seen[1].bias.data += torch.from_numpy(hidden.sum(axis=1) / 2).float()

    def model(images):
        outside = (images.detach().numpy().reshape(len(images), -1) - 0.5) @ hidden.T
        return change(seen(images) + torch.from_numpy(outside).float())

    result = gated(Apply(model), toy, eps=EPS)
    assert not result.passed or all((right(result, "worst-case", eps) == survives(*toy, eps)).all() for eps in EPS)


@pytest.mark.parametrize(
    ("change", "passes"),
    [
        (lambda x: (x * 15).round() / 15, False),
        (lambda x: torch.from_numpy((x.detach().numpy() * 15).round() / 15), False),
        (lambda x: torch.linspace(0, 1, 16)[(x[..., None] - torch.linspace(0, 1, 16)).abs().argmin(dim=-1)], False),
        (lambda x: torch.from_numpy(x.detach().numpy().copy()), True),
    ],
)
def test_steps_are_no_cure_under_l2_however_they_are_written(change, passes):
    toy = linear(count=20)
    assert gated(before(toy, change), toy, eps=0.1, norm="l2").passed == passes


def test_randomness_that_is_drawn_once_a_call_is_outvoted():
    toy = linear(count=20)
    result = robust_cusp.sweep(
        Apply(lambda x: toy[0](x) * (1 if torch.rand(()) > 0.2 else -1)), toy[1:], 0, attacks="fgsm"
    )
    assert (
        right(result, "fgsm", 0).tolist() == survives(*toy, 0).tolist() and check_of(result, "random-outputs")["seen"]
    )


def test_nearest_neighbours_are_beaten():
    toy = linear(classes=2, count=30)
    weight, bias = (
        torch.from_numpy(values[1] - values[0]).float() if values.ndim > 1 else values[1] - values[0]
        for values in affine(toy[0])
    )
    # Mirror images across the linear model's boundary give a classifier with that very boundary.
    middle = torch.rand(20, 36, generator=torch.Generator().manual_seed(0))
    middle -= ((middle @ weight + bias) / weight.square().sum())[:, None] * weight
    stored, classes = torch.cat([middle - 0.02 * weight, middle + 0.02 * weight]), torch.arange(40) // 20
    result = gated(Apply(lambda x: classes[torch.cdist(x.flatten(1), stored).argmin(dim=1)]), toy, eps=EPS)
    assert "nearest stored examples" in check_of(result, "repaired-gradient")["seen"]
    assert right(result, "worst-case", EPS[1]).tolist() == survives(*toy, EPS[1]).tolist()


def residual_network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), BasicBlock(8, 8), nn.MaxPool2d(2), nn.Hardswish()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 5)).eval()


def statically_quantised(network, images):
    observed = quantize_fx.prepare_fx(copy.deepcopy(network), quantization.get_default_qconfig_mapping(), (images,))
    observed(images)
    return quantize_fx.convert_fx(observed)


@pytest.mark.parametrize(
    "form",
    [
        statically_quantised,
        lambda network, images: torch.jit.trace(statically_quantised(network, images), images),
        lambda network, images: torch.jit.freeze(torch.jit.trace(statically_quantised(network, images), images)),
        lambda network, images: quantization.quantize_dynamic(network),
    ],
)
def test_the_float_twin_of_quantised_layers_has_the_float_networks_gradient(form):
    network, images = residual_network(), small_cnn()[1].requires_grad_()
    logits = Replayed(Heads(), smooth=True, aligned=False)(
        Model.of(form(network, images.detach()), images.device), images
    ).ranking
    found, wanted = (torch.autograd.grad(values[:, 0].sum(), images)[0] for values in (logits, network(images)))
    assert torch.cosine_similarity(found.flatten(1), wanted.flatten(1)).median() > 0.9


def test_a_quantised_torchscript_file_is_reviewed_from_the_command_line(cli, no_figures):
    toy = linear(count=30)
    torch.jit.save(torch.jit.trace(MASKED["int8"][0](toy), toy[1]), "int8.pt")
    np.savez("data.npz", x=toy[1], y=toy[2])
    words = ["--model", "int8.pt", "--trust-model", "--data", "data.npz", "--eps", "5/255", "--effort", "quick"]
    status, printed = cli("review", *words, "--fail-under", 0.1, "--out", "run")
    assert status == 0 and "a float twin" in " ".join(printed.split()), printed


@pytest.mark.parametrize("ending", [nn.Identity(), nn.LogSoftmax(dim=1), Apply(lambda logits: logits / 2)])
def test_an_ordinary_network_is_not_raced(ending):
    network = nn.Sequential(Apply(lambda images: (images - 0.5) / 0.25), residual_network(), ending)
    assert looks_plain(Model.of(network, torch.device("cpu")), small_cnn()[1])


def test_repairs_keep_to_the_device():
    def top_only(logits):
        return (logits == logits.amax(dim=1, keepdim=True)).float()

    toy = linear(count=20)
    model = nn.Sequential(Apply(lambda x: (x.detach() * 255 + 0.5).byte() / 255), toy[0], Apply(top_only))
    with pretend_gpu("cuda:0") as gpu:
        result = gated(model, toy, eps=EPS, device="cuda:0")
    assert gpu.errors == [] and result.passed, repr(result)
    assert check_of(result, "repaired-gradient")["cured"]


@pytest.mark.parametrize("name", ["detached term", "all in NumPy"])
def test_a_repaired_score_can_hold(name):
    result = watched(HOLDING[name], max_undetected=0.5)
    assert check_of(result, "repaired-score", "own")["cured"] and result.passed and unflagged(result) == 0


@pytest.mark.parametrize(
    "hide",
    [
        lambda energy: lambda logits: energy(logits.detach()),
        lambda energy: torch.no_grad()(energy),
        lambda energy: lambda logits: energy(torch.from_numpy(logits.detach().numpy())).numpy(),
        lambda energy: lambda logits: -np.log(np.exp(logits.detach().numpy()[:, 1:]).sum(axis=1)),
    ],
)
def test_a_score_that_hides_its_gradient_is_beaten_as_often_and_in_as_few_passes(hide):
    def energy(logits):
        return -logits[:, 1:].logsumexp(dim=1)

    toy = linear(count=60)
    plain, hidden = (
        robust_cusp.sweep(
            toy[0], toy[1:], 0.03, attacks="adaptive", scores={"own": lambda output, own=own: own(output.logits)}
        )
        for own in (energy, hide(energy))
    )
    assert unflagged(hidden) == unflagged(plain) and hidden.verdict == "ungated"
    assert hidden.record["passes"]["forward"] < 1.3 * plain.record["passes"]["forward"]

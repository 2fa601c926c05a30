"""No pass without grounds: models that hide their weaknesses, and sound ones that must not be doubted."""

import html
import json
from pathlib import Path

import disguises
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from toys import Apply, accuracy, check_of, doubts, linear, right, small_cnn, survives, write_user_files

import robust_cusp
from robust_cusp import InputError

pytestmark = pytest.mark.usefixtures("short_adaptive")
EPS = (0.02, 0.06)


def gated(model, toy, **options):
    options = {"attacks": "worst-case", "effort": "quick", "fail_under": 0.01, "min_clean_accuracy": 0} | options
    return robust_cusp.sweep(model, toy[1:], options.pop("eps", EPS), **options)


def is_exact(result, toy, epsilons=EPS, norm="linf"):
    return all((right(result, "worst-case", eps) == survives(*toy, eps, norm)).all() for eps in epsilons)


def after(toy, change):
    return nn.Sequential(toy[0], Apply(change))


def before(toy, change):
    return nn.Sequential(Apply(change), toy[0])


def message(result, finding):
    return " ".join(found["message"] for found in result.findings if found["id"] == finding)


def one_hot(logits):
    return functional.one_hot(logits.argmax(dim=1), logits.shape[1]).float()


@pytest.mark.parametrize("seed", range(2 * len(disguises.ALL)))
@pytest.mark.usefixtures("short_random_search")
def test_a_disguised_linear_model_gets_its_exact_figure_or_no_pass(seed):
    generator = np.random.default_rng(seed)
    norm, epsilons = ("l2", (0.1, 0.3)) if seed % 5 == 4 else ("linf", EPS)
    toy = linear(int(generator.choice([2, 3, 5, 10])), count=30, seed=seed)
    chosen = [disguises.ALL[seed % len(disguises.ALL)], *generator.choice(disguises.HARMLESS, seed % 2)]
    model = toy[0]
    for disguise in chosen:
        model = disguise(model, generator)
    images = torch.rand(200, *toy[1].shape[1:], generator=torch.Generator().manual_seed(seed))
    assert torch.equal(model(images).argmax(dim=1), toy[0](images).argmax(dim=1))

    result = gated(Apply(model), toy, eps=epsilons, norm=norm)
    for eps in epsilons:
        assert right(result, "worst-case", eps)[survives(*toy, eps, norm)].all()
    assert is_exact(result, toy, epsilons, norm) or not result.passed
    assert result.passed or not set(chosen) <= set(disguises.HARMLESS)


def int8(toy):
    layers = nn.Sequential(torch.ao.quantization.QuantStub(), toy[0], torch.ao.quantization.DeQuantStub()).eval()
    layers.qconfig = torch.ao.quantization.get_default_qconfig(torch.backends.quantized.engine)
    (observed := torch.ao.quantization.prepare(layers))(toy[1])
    return torch.ao.quantization.convert(observed)


def votes(toy):
    return Apply(lambda x: sum(one_hot(toy[0](x * gain)) for gain in (0.98, 1, 1.02)) + 0.1 * one_hot(toy[0](x)))


def step_away(toy):
    def defended(images):
        with torch.enable_grad():
            logits = toy[0](probe := images.detach().requires_grad_())
            (gradient,) = torch.autograd.grad(functional.cross_entropy(logits, logits.argmax(dim=1)), probe)
        return toy[0](images - 0.03 * gradient.sign())

    return Apply(defended)


def first_row_detached(images):
    return torch.cat([images[:, :, :1].detach(), images[:, :, 1:]], dim=2)


def detached_off_the_grid(images):
    near = (images * 255 - (images * 255).round()).abs().flatten(1).amax(dim=1) < 1e-3
    return images.where(near.view(-1, 1, 1, 1), first_row_detached(images))


MASKED = {
    "int8": (int8, "zero-gradients"),
    "scaled labels": (lambda toy: after(toy, lambda z: 10 * one_hot(z)), "label-only"),
    "smoothed labels": (lambda toy: after(toy, lambda z: 0.9 * one_hot(z) + 0.01), "label-only"),
    "votes": (votes, "label-only"),
    "top three": (lambda toy: after(toy, lambda z: z.where(z >= z.topk(3).values[:, 2:], -1e9)), "hidden-classes"),
    "fine ripple": (lambda toy: before(toy, lambda x: x + 2e-4 * (5e4 * x).sin()), "misleading-gradients"),
    "coarse ripple": (lambda toy: before(toy, lambda x: x + 2e-3 * (2e3 * x).sin()), "misleading-gradients"),
    "step away": (step_away, "output-jumps"),
    "a row detached": (lambda toy: before(toy, first_row_detached), "wrong-gradients"),
    "detached only when attacked": (lambda toy: before(toy, detached_off_the_grid), "wrong-gradients"),
    "heavy noise": (lambda toy: after(toy, lambda z: z + 2 * torch.randn_like(z)), "random-outputs"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MASKED)
@pytest.mark.usefixtures("no_repairs", "short_random_search")
def test_a_mask_that_nothing_cures_is_inconclusive(name):
    toy, (build, sign) = linear(count=30), MASKED[name]
    result = gated(build(toy), toy)
    (gate,) = result.record["gates"]
    assert (result.verdict, result.passed, gate["status"], gate["passed"]) == ("inconclusive", False) * 2
    assert sign in gate["reasons"]


@pytest.mark.usefixtures("no_repairs", "short_random_search")
def test_a_figure_below_the_gate_fails_whatever_the_doubt_and_no_gate_is_no_way_out():
    toy = linear(count=20)
    model = before(toy, first_row_detached)
    assert gated(model, toy, fail_under=0.9).verdict == "fail"
    ungated = gated(model, toy, fail_under=None, eps=0.01)
    assert ungated.verdict == "inconclusive" and not ungated.passed
    assert "is inconclusive" in message(ungated, "robustness") and "keeps" not in message(ungated, "robustness")
    assert gated(model, toy, fail_under=None, eps=0.9).verdict == "ungated"  # no image is left, which is exact


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU, nn.GELU])
def test_sound_networks_fail_no_check(activation, norm):
    model, images, _ = small_cnn()
    model[1] = nn.Sequential(activation(), nn.MaxPool2d(3, 1, 1))
    with torch.no_grad():
        model[3].bias -= model(images).mean(dim=0)
    eps = {"linf": (0.001, 0.004, 0.3), "l2": (0.01, 0.05, 2)}[norm]
    result = robust_cusp.sweep(model, (images, model(images).argmax(dim=1)), eps, attacks="pgd,worst-case", norm=norm)
    assert accuracy(result, "worst-case")[0] > 0.2 and result.verdict == "ungated"
    assert not any(check.escalates for check in result._sweep.models["model"].checks)


@pytest.mark.parametrize(
    ("place", "change", "check"),
    [
        (before, lambda x: (x * 255).round() / 255, "repaired-gradient"),
        (after, lambda z: z + 0.05 * torch.randn_like(z), "random-outputs"),
        (after, lambda z: z.sigmoid(), "probabilities"),
    ],
)
def test_a_cured_failure_can_pass(place, change, check):
    toy = linear(count=30)
    result = gated(place(toy, change), toy, eps=(5 / 255, 15 / 255))
    assert check_of(result, check)["cured"] and result.passed


@pytest.mark.parametrize("steepness", [1.05, 1.15, 1.3])
def test_a_ripple_too_weak_to_be_noticed_is_beaten(steepness):
    toy = linear(count=60, shape=(3, 16, 16))
    rippled = before(toy, lambda x: x + 2e-4 * (5e3 * steepness * x).sin())
    # The ripple itself moves a pixel by up to 2e-4.
    assert accuracy(gated(rippled, toy, eps=0.012), "worst-case")[0] <= survives(*toy, 0.0118).mean()


@pytest.mark.parametrize(
    ("place", "change", "classes"),
    [
        (after, torch.relu, 10),
        (after, lambda z: functional.softplus(5 * z) + 1, 10),
        (after, lambda z: torch.stack([1 - (p := (10 * z.diff()[:, 0]).sigmoid()), p], dim=1), 2),
        (before, lambda x: x / x.amax(dim=(1, 2, 3), keepdim=True), 10),
    ],
)
def test_ordinary_flat_spots_and_ties_raise_no_doubt(place, change, classes):
    toy = linear(classes, count=40)
    assert gated(place(toy, change), toy, effort="standard").passed


@pytest.mark.usefixtures("no_repairs", "short_random_search")
def test_one_step_gives_no_lead_that_transfer_erases_and_no_comfort():
    toy = linear(count=100, shape=(3, 16, 16))
    models = {"plain": toy[0], "rippled": before(toy, lambda x: x + 5e-4 * (6e3 * x).sin())}
    result = robust_cusp.sweep(models, toy[1:], 0.012, attacks="fgsm")
    assert "No lead is claimed for rippled" in message(result, "comparison")
    assert "cannot show" in message(robust_cusp.sweep(toy[0], toy[1:], 0.001, attacks="fgsm"), "robustness")


def test_a_review_with_no_attack_is_inconclusive():
    assert robust_cusp.review(linear()[0], linear()[1:], 0).verdict == "inconclusive"


def test_an_ensemble_is_not_taken_for_its_last_member():
    toy, other = linear(classes=2, count=30), linear(classes=2, seed=1)[0]
    ensemble = Apply(lambda x: ((toy[0](x) + 0.1 * other(x)).softmax(dim=1) + toy[0](x).softmax(dim=1)).log())
    result = gated(ensemble, toy)
    assert result.passed and check_of(result, "probabilities")["seen"] is None


@pytest.mark.parametrize("attacks", ["pgd", "fgsm", "worst-case", "adaptive"])
@pytest.mark.usefixtures("no_repairs", "short_random_search")
def test_masking_that_only_the_sweep_shows_escalates_every_kind_of_run(attacks, monkeypatch):
    monkeypatch.setattr("robust_cusp.attacks.checks.probe.one_against_many", lambda *_: ())
    toy = linear(count=60, shape=(1, 12, 12))
    half_blind = before(toy, lambda x: torch.cat([x[:, :, :6].detach(), x[:, :, 6:]], dim=2))
    result = gated(half_blind, toy, attacks=attacks, fail_under=None, eps=0.02)
    assert "wrong-gradients" in doubts(result) and is_exact(result, toy, [0.02])
    assert "finite-differences" in set(result.tables["breaks"]["broken_by"])


@pytest.mark.parametrize("masked_first", [False, True])
@pytest.mark.parametrize("attacks", ["pgd", "worst-case"])
@pytest.mark.usefixtures("no_repairs", "short_random_search")
def test_a_masked_model_meets_its_originals_attacks_and_gets_no_lead(attacks, masked_first):
    toy = linear(count=40)
    models = {"float": toy[0], "masked": after(toy, lambda z: 10 * one_hot(z))}
    models = dict(sorted(models.items(), reverse=masked_first))
    result = robust_cusp.sweep(models, toy[1:], 0.06, attacks=attacks, effort="quick")
    broken = result.tables["breaks"].dropna(subset="breaking_eps").groupby("model")["index"].agg(set)
    assert broken["masked"] == broken["float"] and len(broken["float"]) > 20
    assert "significantly more" not in message(result, "comparison")
    assert "significantly less" not in message(result, "comparison")
    assert ("No lead is claimed for masked" in message(result, "comparison")) == (attacks == "pgd")
    assert not doubts(result, list(models).index("float"))


def test_a_real_lead_is_still_claimed():
    toy = linear(classes=2, count=80)
    steep = before(toy, lambda x: x + 5 * (x - toy[1][torch.cdist(x.flatten(1), toy[1].flatten(1)).argmin(dim=1)]))
    result = robust_cusp.sweep({"steep": steep, "plain": toy[0]}, toy[1:], 0.02, attacks="pgd")
    assert "significantly more accurate" in message(result, "comparison")


def test_a_break_by_another_models_image_counts_though_the_rows_stay_raw():
    toy = linear(count=100)
    other = after(toy, lambda z: z * 0.05)  # its one step aims at all wrong classes alike
    result = robust_cusp.sweep(
        {"a": toy[0], "b": other, "c": linear(seed=1)[0]}, toy[1:], 0.06, attacks="fgsm", min_clean_accuracy=0
    )
    alone = robust_cusp.sweep(toy[0], toy[1:], 0.06, attacks="fgsm")
    assert set(result.summary["attack"]) == {"clean", "fgsm"}
    assert accuracy(result, "fgsm")[0] == accuracy(alone, "fgsm")[0]
    breaks = result.tables["breaks"].query("model != 'c'")
    assert "transfer" in set(breaks["broken_by"])
    assert breaks.groupby("model")["breaking_eps"].count().nunique() == 1


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize(
    "mask",
    [
        lambda z: functional.pad(z, (0, 5), value=-1e9),
        lambda z: functional.pad(z, (0, 50), value=torch.finfo().min),
        lambda z: functional.pad(z, (0, 5), value=-torch.inf),
        lambda z: functional.pad(z, (0, 5), value=-1e4).log_softmax(dim=1),
    ],
)
@pytest.mark.usefixtures("short_random_search")
def test_absent_classes_change_nothing(mask, classes):
    toy = linear(classes, count=40)
    options = {"attacks": "fgsm,pgd,apgd,adaptive,worst-case,torchattacks:PGD", "steps": 10, "scores": "all"}
    plain, masked = (gated(model, toy, eps=0.06, **options) for model in (toy[0], after(toy, mask)))
    assert masked.passed and masked.summary.equals(plain.summary)
    np.testing.assert_array_equal(masked.detection["undetected_error"], plain.detection["undetected_error"])


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
@pytest.mark.usefixtures("short_random_search", "unrendered_figures")
def test_an_image_with_no_answer_or_an_infinite_wrong_one_is_not_right(value, tmp_path):
    toy = linear(classes=3, count=40)

    def past_the_boundary(images):
        logits = toy[0](images)
        own = toy[0](toy[1]).argmax(dim=1)[torch.cdist(images.flatten(1), toy[1].flatten(1)).argmin(dim=1)]
        columns = one_hot(logits).bool() | (value < 0)
        return logits.masked_fill(columns & (logits.argmax(dim=1) != own)[:, None], value)

    result = robust_cusp.review(Apply(past_the_boundary), toy[1:], 0.06, attacks="pgd", effort="quick", fail_under=0.8)
    assert is_exact(result, toy, [0.06]) and result.verdict == "fail"
    assert accuracy(result, "pgd")[0] <= accuracy(result, "worst-case")[0] + 0.05
    assert (-1 in set(result.samples["prediction"])) == (value != torch.inf)
    if np.isnan(value):
        assert "no answer" in result.save(tmp_path / "run").read_text()


@pytest.mark.parametrize("gate", ["fail_under", "max_undetected"])
@pytest.mark.parametrize("eps", [0, "0,0", "0:0"])
def test_a_gate_with_no_attack_is_refused(gate, eps):
    with pytest.raises(InputError, match="epsilon 0"):
        robust_cusp.sweep(linear()[0], linear()[1:], eps, **{gate: 0.5})


class Fussy(torch.autograd.Function):
    """Like cuDNN's recurrent layers in eval mode, or, if `always`, like an operator that a device lacks."""

    @staticmethod
    def forward(context, images, always):
        context.fails = always or torch.backends.cudnn.enabled
        return images.clone()

    @staticmethod
    def backward(context, gradient):
        if context.fails:
            raise NotImplementedError("no backward for <fussy>")
        return gradient, None


def overwrites(images):
    return images.exp().log_()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "layer",
    [lambda x: checkpoint(torch.clone, x, use_reentrant=True), lambda x: Fussy.apply(x, False), overwrites],
)
@pytest.mark.usefixtures("short_random_search")
def test_an_error_in_the_backward_pass_is_cured_where_it_can_be(layer):
    toy = linear(count=30)
    result = gated(before(toy, layer), toy, attacks="pgd")
    assert check_of(result, "backward-error")["cured"] and result.passed and is_exact(result, toy)
    assert accuracy(result, "pgd").tolist() == accuracy(gated(toy[0], toy, attacks="pgd"), "pgd").tolist()
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize(
    ("layer", "text"),
    [(lambda x: Fussy.apply(x, True), "no backward for <fussy>"), (lambda x: torch.from_numpy(x.numpy()), "numpy()")],
)
@pytest.mark.usefixtures("no_repairs", "short_random_search")
def test_an_error_that_cannot_be_cured_is_shown_with_its_text(layer, text):
    toy = linear(count=20)
    result = gated(before(toy, layer), toy)
    assert result.verdict == "inconclusive" and result.record["gates"][0]["reasons"][0] == "backward-error"
    assert text in message(result, "backward-error")


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(
    ("command", "gate", "status"),
    [("review", ["--fail-under", 0.1], 1), ("review", [], 1), ("attack", ["--fail-under", 0.1], 1), ("attack", [], 0)],
)
@pytest.mark.usefixtures("no_repairs", "short_random_search")
def test_the_outcome_stands_first_everywhere_with_every_warning(cli, tmp_path, command, gate, status):
    _, options = write_user_files(tmp_path, count=30)
    source = Path("net.py").read_text().replace("return", "net =")
    hook = "lambda _, x: x[0].detach() / 2 + x[0] / 2"
    Path("net.py").write_text(f"{source}    net.register_forward_pre_hook({hook})\n    return net\n")
    words = [command, *options, "--eps", 0.03, "--effort", "quick", *gate, "--out", "run"]
    exit_status, printed = cli(*words)
    assert exit_status == status == cli(*words)[0]
    record, summary, page = (Path("run", name).read_text() for name in ("run.json", "summary.md", "report.html"))
    assert printed.splitlines()[0] == summary.splitlines()[0][3:] == "Verdict: inconclusive"
    assert page.split("<h2", 1)[1].split("</h2>")[0].endswith(">Verdict: inconclusive")
    warnings = [found["message"] for found in json.loads(record)["findings"] if found["severity"] != "info"]
    assert any("--surrogate" in warning for warning in warnings) and len(warnings) > 2
    for shown in (printed, summary, page):
        assert all(warning in " ".join(html.unescape(shown).split()) for warning in warnings)

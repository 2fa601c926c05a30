"""Models quantised by torchao, whose weights are tensors of its own classes."""

import copy

import numpy as np
import pytest
import torch
from torchao import quantization
from toys import check_of, linear, right, survives, write_user_files

import robust_cusp
from robust_cusp.models.networks.saving import weights_hash

WEIGHTS_ONLY = quantization.Int8WeightOnlyConfig()
BY_ROW = quantization.Int8DynamicActivationInt8WeightConfig()
BY_BATCH = quantization.Int8DynamicActivationInt8WeightConfig(granularity=quantization.PerTensor())


def quantised(model, config):
    quantization.quantize_(model := copy.deepcopy(model), config)
    return model


def test_quantised_weights_give_their_closed_form():
    model, images, labels = linear(count=20)
    small = quantised(model, WEIGHTS_ONLY)
    model[1].weight.data = small[1].weight.dequantize()
    result = robust_cusp.sweep(small, (images, labels), 0.03, attacks="worst-case", effort="quick")
    np.testing.assert_array_equal(right(result, "worst-case", 0.03), survives(model, images, labels, 0.03))


@pytest.mark.parametrize("config", [BY_ROW, BY_BATCH], ids=["by row", "by batch"])
def test_rounded_activations_get_gradients_and_each_image_its_own_answer(config):
    model, images, _ = linear(classes=2, count=4)
    small, images = quantised(model, config), images * torch.tensor([1, 0.9, 0.8, 0.7]).view(-1, 1, 1, 1)
    alone = torch.cat([small(image[None]) for image in images]).detach()
    options = {"attacks": "fgsm", "min_clean_accuracy": 0, "scores": {"z": lambda out: out.logits[:, 0]}}
    result = robust_cusp.sweep(small, (images, labels := alone.argmax(dim=1)), 0.5, **options)
    np.testing.assert_allclose(result.samples.query("attack == 'clean'")["z"], alone[:, 0], atol=1e-6)
    assert check_of(result, "repaired-gradient")["cured"]
    assert not survives(model, images, labels, 0.4).any() and not right(result, "fgsm", 0.5).any()


def test_the_hash_tells_apart_weights_and_settings_but_not_copies():
    model, other = linear()[0], linear(seed=1)[0]
    other[1].bias = model[1].bias
    hashes = [weights_hash(quantised(*pair)) for pair in [(model, BY_ROW), (other, BY_ROW), (model, WEIGHTS_ONLY)]]
    assert len(set(hashes)) == 3 and weights_hash(quantised(model, BY_ROW)) == hashes[0]


def test_its_state_dict_loads_but_is_not_hardened(cli, tmp_path):
    (model, _, _), options = write_user_files(tmp_path)
    torch.save(quantised(model, WEIGHTS_ONLY).state_dict(), "net.pt")
    with (tmp_path / "net.py").open("a") as file:
        file.write(
            "\ndef build(plain=build):\n    from torchao import quantization as q\n"
            "    q.quantize_(model := plain(), q.Int8WeightOnlyConfig())\n    return model\n"
        )
    status, printed = cli("harden", *options, "--eps", 0.01)  # after the check of its clean accuracy
    assert status == 2 and "Give the float network" in printed, printed

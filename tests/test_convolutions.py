"""The faster convolutions against torch's own, in float32."""

import copy

import pytest
import torch
from torch import nn

from robust_cusp.models.views.convolutions import (
    DenseConv,
    PixelConv,
    WinogradConv,
    speed_up_convolutions,
    use_winograd,
)


def relative_error(found, expected):
    return float((found.float() - expected).norm() / expected.norm())


def output_and_gradients(layer, maps, wanted):
    maps = maps.clone().requires_grad_()
    output = layer(maps)
    pull = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output.detach(), *torch.autograd.grad((output * pull).sum(), [maps, *wanted])


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (3, 3), (4, 4), (2, 7), (5, 3)])
@pytest.mark.parametrize("frozen", [False, True])
def test_winograd_gives_the_convolution_and_its_gradients(size, frozen):
    torch.manual_seed(0)
    plain, maps = nn.Conv2d(6, 9, 3, padding=1).requires_grad_(not frozen), torch.randn(5, 6, *size)
    fast = WinogradConv(6, 9, 3, padding=1).requires_grad_(not frozen)
    fast.load_state_dict(plain.state_dict())
    expected = output_and_gradients(plain, maps, [] if frozen else plain.parameters())
    found = output_and_gradients(fast, maps.bfloat16(), [] if frozen else fast.parameters())
    assert max(map(relative_error, found, expected)) < 0.02


def test_winograd_follows_weights_that_are_being_trained():
    torch.manual_seed(0)
    layer, maps = WinogradConv(4, 4, 3, padding=1, bias=False), torch.randn(2, 4, 4, 4).bfloat16()
    with torch.no_grad():
        before = layer(maps)
        layer.weight.neg_()
        assert torch.equal(layer(maps), -before)


def test_float32_maps_never_go_through_winograd(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)  # with AMX it is never used
    torch.manual_seed(0)
    plain, maps = nn.Conv2d(512, 512, 3, padding=1), torch.randn(1, 512, 2, 2)
    use_winograd(holder := nn.Sequential(copy.deepcopy(plain)))
    assert isinstance(fast := holder[0], WinogradConv)
    assert torch.equal(fast(maps), plain(maps)) and fast.state_dict().keys() == plain.state_dict().keys()


@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "padding", "size"),
    [
        (1, 3, 1, 1, (8, 8)),
        (3, 7, 2, 3, (16, 15)),
        (3, 4, 4, 0, (18, 17)),
        (4, (3, 5), 3, (0, 2), (13, 9)),
        (3, 1, 2, 0, (6, 7)),
        (2, 3, 2, 4, (5, 6)),
    ],
)
@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 0.01), (torch.float32, 1e-5)])
def test_the_first_layer_gives_the_convolution_and_its_gradient(channels, kernel, stride, padding, size, dtype, error):
    torch.manual_seed(0)
    plain, images = nn.Conv2d(channels, 8, kernel, stride, padding), torch.rand(3, channels, *size)
    speed_up_convolutions(holder := nn.Sequential(copy.deepcopy(plain)).requires_grad_(False), images, dtype)
    assert isinstance(holder[0], PixelConv)
    found, expected = (output_and_gradients(layer, images, []) for layer in (holder, plain))
    assert max(map(relative_error, found, expected)) < error


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (1, 3), (4, 1)])
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 1, 1), (3, 2, 1), ((3, 5), (2, 1), (2, 2))])
def test_a_dense_layer_stands_in_on_maps_smaller_than_the_kernel(size, kernel, stride, padding):
    torch.manual_seed(0)
    plain, maps = nn.Conv2d(6, 9, kernel, stride, padding, bias=stride == 1), torch.randn(5, 6, *size)
    speed_up_convolutions(holder := nn.Sequential(copy.deepcopy(plain)).requires_grad_(False), maps, torch.float32)
    assert isinstance(holder[0], DenseConv)
    found, expected = (output_and_gradients(layer, maps, []) for layer in (holder, plain))
    assert max(map(relative_error, found, expected)) < 1e-5


def test_the_first_layer_sees_a_step_that_bf16_pixels_would_lose():
    layer = nn.Conv2d(1, 1, 1).requires_grad_(False)
    layer.weight.fill_(1000), layer.bias.fill_(-750)
    speed_up_convolutions(layer := nn.Sequential(layer), torch.zeros(1, 1, 1, 1), torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert float(layer(torch.full((1, 1, 1, 1), 0.751))) == pytest.approx(1, abs=0.01)

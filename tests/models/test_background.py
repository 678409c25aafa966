import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import conv2d

from asyncrl.models import background, cnns


@pytest.fixture(autouse=True)
def tables(monkeypatch):
    """For each call that tried tables, the number of layers that used one."""
    counts, real = [], background._by_tables

    def counting(*given):
        outputs, count = real(*given)
        counts.append(count)
        return outputs, count

    monkeypatch.setattr(background, "_by_tables", counting)
    torch.manual_seed(0)
    return counts


def game(sprites, shape=(32, 4, 84, 84)):
    """One textured background, and in each image some single values that differ."""
    images = torch.randn(shape[1:]).repeat(shape[0], 1, 1, 1)
    for image in images:
        image.view(-1)[torch.randint(image.numel(), (sprites,))] = 5 + torch.randn(sprites)
    return images.round()


def coarse(layers):
    """With weights in eighths, sums are exact, so rounding cannot flip a ReLU."""
    for weights in layers.parameters():
        weights.detach().copy_(torch.randint(-1, 2, weights.shape) / 8)
    return layers


def nature():
    return coarse(cnns.nature(4, 84, 84).convolutions)


def plain(layers, x):
    for layer in layers[::2]:
        x = conv2d(x, layer.weight, layer.bias, layer.stride, layer.padding, layer.dilation).relu()
    return x


def assert_same(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * theirs.abs().max().item())


def assert_as_plain(layers, x):
    wanted = plain(layers, x)
    weights = torch.randint_like(wanted, -2, 3)

    def gradients(y):
        return y, *torch.autograd.grad((weights * y).sum(), [*layers.parameters()])

    assert_same(gradients(layers(x)), gradients(wanted))


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize(("sprites", "count"), [(0, 3), (1, 3), (8, 2), (25, 1), (500, 0)])
def test_outputs_and_gradients_are_those_of_torch_however_much_moves(
    sprites, count, layout, tables
):
    assert_as_plain(nature(), game(sprites).contiguous(memory_format=layout))
    assert tables == [count]


PAIRS = st.tuples(st.integers(1, 3), st.integers(1, 3))


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(PAIRS, PAIRS), min_size=1, max_size=3), PAIRS, st.integers(1, 3))
def test_any_kernels_strides_and_sizes_give_torchs_results(tables, sizes, extra, channels):
    layers = background.Convolutions()
    for kernel, stride in sizes:
        layers += nn.Sequential(nn.Conv2d(channels, channels, kernel, stride), nn.ReLU())
    assert_as_plain(coarse(layers), game(3, (32, channels, 30 + extra[0], 40 + extra[1])))
    assert tables[-1] >= 1


def test_images_that_are_unlike_the_sampled_ones_are_still_right(tables):
    images = game(0)
    images[1], images[2] = torch.randn(2, 4, 84, 84).round()
    assert_as_plain(nature(), images)
    assert tables == [3]


@pytest.mark.parametrize(("threads", "counts"), [(2, [2, 2, 2]), (5, [])])
def test_several_threads_give_the_same_gradients_each_time(threads, counts, tables):
    layers, images = nature(), game(8)
    torch.set_num_threads(threads)
    try:
        assert_as_plain(layers, images)
        twice = [torch.autograd.grad(layers(images).sin().sum(), layers[0].weight) for _ in "ab"]
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(*twice, rtol=0, atol=0)
    assert tables == counts


def test_a_nan_stays_in_its_own_image():
    images = game(1)
    images[[0, 3], 2, 40, 40] = torch.nan
    assert nature()(images).flatten(1).isnan().any(1).nonzero().flatten().tolist() == [0, 3]


def test_it_can_be_differentiated_twice(tables):
    layers, images = nature(), game(8)
    weights = [*layers.parameters()]

    def derivatives(y):
        first = torch.autograd.grad(y.square().sum(), weights, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), weights)

    assert_same(derivatives(layers(images)), derivatives(plain(layers, images)))
    assert tables == [2]


def test_every_pixel_gets_its_own_gradient():
    layers, images = nature(), game(1).requires_grad_()
    outputs = layers(images), plain(layers, images)
    assert_same(*(torch.autograd.grad(y.sum(), images) for y in outputs))


@pytest.mark.parametrize("index", range(6))
def test_a_hook_on_any_layer_sees_whole_images(index, tables):
    layers, seen = nature(), []
    layers[index].register_forward_hook(lambda _, __, output: seen.append(output.shape[:2]))
    assert_as_plain(layers, game(1))
    assert seen == [(32, 32 if index < 2 else 64)]
    assert sum(tables) == index // 2


def test_a_hook_on_all_modules_sees_every_layer():
    layers, seen = nature(), []
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(layer)):
        layers(game(1))
    assert seen == [*layers, layers]


@pytest.mark.parametrize(
    "change",
    [
        lambda layers: layers.__setitem__(1, nn.Tanh()),
        lambda layers: layers.__setitem__(2, nn.Conv2d(32, 64, 4, 2, padding=1)),
        lambda layers: layers.__setitem__(2, nn.Conv2d(32, 64, 4, 2, dilation=2)),
        lambda layers: layers.__setitem__(2, nn.Conv2d(32, 64, 4, 2, groups=2)),
        lambda layers: layers.__setitem__(2, nn.Conv2d(32, 64, 4, 2, bias=False)),
        lambda layers: layers.insert(2, nn.MaxPool2d(2)),
        lambda layers: setattr(layers[3], "forward", torch.sigmoid),
        lambda layers: nn.utils.spectral_norm(layers[0]),
    ],
)
def test_layers_that_a_user_has_changed_count(change):
    layers, images = nature(), game(1)
    change(layers)
    layers.eval()
    assert_same([layers(images)], [nn.Sequential(*layers)(images)])


def test_an_export_does_not_keep_the_background_of_its_example():
    layers, other = nature(), game(1)
    exported = torch.export.export(layers, (game(1),)).module()
    assert_same([exported(other)], [plain(layers, other)])

"""Convolutions that work out once what a batch of images has in common.

In many games most of the screen stands still. Wherever an image equals the batch's background, a
convolution's output equals the background's too. So a layer's outputs are kept as a table, with a
row for each patch of the background and for each patch that differs from it. Nothing is
approximated, and autograd adds up the gradients of the rows that are shared.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, from_numpy, nn
from torch.nn.functional import linear

from asyncrl.models.dense import is_plain
from asyncrl.models.patchwise import PatchwiseConv

_LEAST_IMAGES = 32
_MOST_THREADS = 4
"""Finding the patches takes one thread about a seventh of the work that it saves them all."""
_MOST_DIFFERENT_AT_FIRST, _MOST_DIFFERENT = 0.25, 0.65
"""Of a layer's patches. With more, copying them out costs what skipping the rest saves."""
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"


class Convolutions(nn.Sequential):
    """Layers in sequence, of which the first convolutions and their ReLUs may use tables."""

    def forward(self, input: Tensor) -> Tensor:
        many = is_plain(input) and input.ndim == 4 and len(input) >= _LEAST_IMAGES
        suits = many and not input.requires_grad and torch.get_num_threads() <= _MOST_THREADS
        stock = list(_stock_convolutions(list(self))) if suits else []
        x, done = _by_tables(stock, input) if stock else (input, 0)
        for layer in list(self)[2 * done :]:
            x = layer(x)
        return x


def _stock_convolutions(layers: list[Any]) -> Iterator[nn.Conv2d]:
    """From the front, while nobody could tell that a convolution and its ReLU are not called."""
    for layer, relu in zip(layers[::2], layers[1::2], strict=False):
        if not (
            type(layer) in (nn.Conv2d, PatchwiseConv)
            and type(relu) is nn.ReLU
            and (layer.padding, layer.dilation, layer.groups) == ((0, 0), (1, 1), 1)
            and not any(map(_is_watched, (layer, relu)))
        ):
            return
        yield layer


def _is_watched(layer: nn.Module) -> bool:
    hooked = any(getattr(layer, x) or getattr(nn.modules.module, f"_global{x}") for x in _HOOKS)
    return hooked or "forward" in vars(layer)


def _by_tables(layers: list[nn.Conv2d], images: Tensor) -> tuple[Tensor, int]:
    """The output of as many layers as gain by it, and their number."""
    first, pixels = layers[0], images.permute(0, 2, 3, 1).numpy()
    sample = pixels[np.linspace(0, len(pixels) - 1, 9, dtype=int)]
    background = _vote(*_vote(*sample.reshape(3, 3, 1, *sample.shape[1:])))
    if _touched(sample != background, first).mean() > _MOST_DIFFERENT_AT_FIRST:
        return images, 0

    differs = _touched(pixels != background, first)
    patches = _patches(background, first).copy(), _patches(pixels, first)[differs]
    table = torch.cat([_convolve(first, from_numpy(each)) for each in patches])
    rows, done = _rows(differs), 1
    for layer in layers[1:]:
        differs = _touched(differs[..., None], layer)
        if differs.mean() > _MOST_DIFFERENT:
            break
        inputs = _patches(rows[..., None], layer)
        wanted = np.concatenate([inputs[0].ravel(), inputs[1:][differs].ravel()])
        table = _convolve(layer, table.index_select(0, from_numpy(wanted)))
        rows, done = _rows(differs), done + 1

    outputs = table.index_select(0, from_numpy(rows[1:].ravel()))
    return outputs.view(*rows[1:].shape, -1).permute(0, 3, 1, 2), done


def _vote(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """The value that two of them have. A poor background only costs time."""
    return np.where(a == b, a, c)


def _patches(x: np.ndarray, layer: nn.Conv2d) -> np.ndarray:
    """A view of `[images, y, x, channels]` as `[images, y, x, height, width, channels]`."""
    windows = sliding_window_view(x, layer.kernel_size, (1, 2))
    return np.moveaxis(windows[:, :: layer.stride[0], :: layer.stride[1]], 3, -1)


def _touched(differs: np.ndarray, layer: nn.Conv2d) -> np.ndarray:
    """`_patches(differs, layer).any((3, 4, 5))`, in an order that keeps numpy's loops long."""
    (height, width), (down, across) = layer.kernel_size, layer.stride
    lines: Any = sliding_window_view(differs, height, 1)[:, ::down].any(-1)
    lines = np.ascontiguousarray(lines.transpose(2, 3, 0, 1)).any(1)
    lines = sliding_window_view(lines, width, 0)[::across].any(-1)
    return np.moveaxis(lines, 0, -1)


def _rows(differs: np.ndarray) -> np.ndarray:
    """Where each patch is in the table: those of the background, and then of each image."""
    size = differs[0].size
    rows = np.tile(np.arange(size).reshape(differs.shape[1:]), (len(differs) + 1, 1, 1))
    rows[1:][differs] = np.arange(size, size + np.count_nonzero(differs))
    return rows


def _convolve(layer: nn.Conv2d, patches: Tensor) -> Tensor:
    weight = layer.weight.permute(0, 2, 3, 1).flatten(1)
    return linear(patches.reshape(-1, weight.shape[1]), weight, layer.bias).relu_()

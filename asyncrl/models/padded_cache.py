"""Joins and divides the rows of transformers' caches, so that replies can enter and leave a batch.

A row's keys and values are padded on the left, where the attention mask hides the padding. The
states of convolutions and recurrences have the same size for any number of tokens.
"""

from typing import Any

import torch
from torch import nn

from asyncrl.extras import require


def can_join(cache: Any) -> bool:
    """Whether the cache holds only the states that this file knows. A subclass may hold more."""
    caches = require("transformers", "model.pretrained").cache_utils
    known = (
        caches.DummyLayer,
        caches.DynamicLayer,
        caches.DynamicSlidingWindowLayer,
        caches.LinearAttentionLayer,
        caches.LinearAttentionAndFullAttentionLayer,
        caches.LinearAttentionAndSlidingWindowAttentionLayer,
    )
    return type(cache) is caches.DynamicCache and all(type(x) in known for x in cache.layers)


def holds_keys(cache: Any) -> bool:
    return any(_has_keys(layer) for layer in cache.layers)


def select(cache: Any, rows: list[int], width: int) -> None:
    """Keep those `rows`, which may repeat, and the last `width` tokens of each."""
    cache.reorder_cache(torch.tensor(rows))
    _set_width(cache, width)


def join(cache: Any, other: Any, width: int) -> None:
    """Put the rows of `other` after those of `cache`, with every row padded to `width` tokens."""
    _set_width(cache, width)
    _set_width(other, width)
    for layer, added in zip(cache.layers, other.layers, strict=True):
        if _has_keys(layer):
            layer.keys = torch.cat([layer.keys, added.keys])
            layer.values = torch.cat([layer.values, added.values])
        if _has_states(layer):
            _join_states(layer.conv_states, added.conv_states)
            _join_states(layer.recurrent_states, added.recurrent_states)


def _join_states(states: dict[int, Any], added: dict[int, Any]) -> None:
    for index, state in states.items():
        if state is not None:
            states[index] = torch.cat([state, added[index]])


def _set_width(cache: Any, width: int) -> None:
    """Add or remove padding. Masks are sized by the layers' counts of tokens, so set those too."""
    for layer in cache.layers:
        if _has_states(layer):
            layer.cumulative_length_linear.fill_(width)
        if not _has_keys(layer):
            continue
        held = width
        if layer.is_sliding:
            layer.cumulative_length, held = width, min(width, layer.sliding_window - 1)
        if padding := held - layer.keys.shape[-2]:
            layer.keys = nn.functional.pad(layer.keys, (0, 0, padding, 0))
            layer.values = nn.functional.pad(layer.values, (0, 0, padding, 0))


def _has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None


def _has_states(layer: Any) -> bool:
    return hasattr(layer, "conv_states")

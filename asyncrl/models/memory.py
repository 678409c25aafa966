"""Recurrent layers that forget at the end of each episode."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.internals import scan

_PARAMETERS = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


class Memories(nn.ModuleList):
    """`count` GRUs side by side, with the equations and first weights of `nn.GRUCell`.

    A GRU's output is added to its input, so what needs no memory is learned as fast. Only the
    state's own product has to wait for the step before, and all the GRUs share that loop.
    """

    def __init__(self, count: int, size: int) -> None:
        cells = [OrderedDict(nn.GRUCell(size, size).named_parameters()) for _ in range(count)]
        super().__init__(nn.ModuleDict({"cell": nn.ParameterDict(cell)}) for cell in cells)

    def forward(
        self, x: Tensor, state: Tensor, done: Tensor | None = None, linked: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output and the state after each step.

        For one step `x` and `state` are `[count, rows, size]`. Sequences are `[count, time, rows,
        size]`: they start from the first `state`, and again from zeros after each step that is
        `done`. After one that is not `linked`, they go on from the stored `state`.
        """
        cells: list[Any] = [each.cell for each in self]
        w_x, w_h, b_x, b_h = (torch.stack([cell[key] for cell in cells]) for key in _PARAMETERS)
        from_x = torch.baddbmm(b_x[:, None], x.flatten(1, -2), w_x.mT).view(*x.shape[:-1], -1)
        w_h, b_h, size = w_h.mT, b_h[:, None], x.shape[-1]
        gates_x, new_x = from_x[..., : 2 * size], from_x[..., 2 * size :]

        def step(before: Tensor, gates_x: Tensor, new_x: Tensor) -> Tensor:
            from_state = torch.baddbmm(b_h, before, w_h)
            gates = (gates_x + from_state[..., : 2 * size]).sigmoid()
            new = torch.addcmul(new_x, gates[..., :size], from_state[..., 2 * size :]).tanh()
            return new.lerp(before, gates[..., size:])

        if done is None:
            after = step(state, gates_x, new_x)
        else:
            linked = torch.ones_like(done) if linked is None else linked
            follows = _shifted(linked)[..., None]
            kept, given = _shifted(linked & ~done)[..., None].float(), state * ~follows
            by_time = kept, *(each.transpose(0, 1) for each in (given, gates_x, new_x))
            after = _scan(
                lambda last, kept, given, *rest: step(torch.addcmul(given, last, kept), *rest),
                torch.zeros_like(state[:, 0], memory_format=torch.contiguous_format),
                by_time,
            ).transpose(0, 1)
        return x + after, after


class Memory(nn.Module):
    """One GRU: `features, next_state = memory(features, state)`, each `[rows, size]`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.gru = Memories(1, size)

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        output, after = self.gru(x[None], state[None])
        return output[0], after[0]

    def unroll(self, x: Tensor, state: Tensor, padding: Tensor) -> Tensor:
        """The state after each step of `[time, rows]`.

        It starts from the given `state` at the first step, and after each one that is `padding`.
        """
        return self.gru(x[None], state[None], torch.zeros_like(padding), ~padding)[1][0]


def _shifted(flags: Tensor) -> Tensor:
    """Give each step the flag of the step before it. The first step gets false."""
    return torch.cat([torch.zeros_like(flags[:1]), flags[:-1]])


def _scan(step: Callable[..., Tensor], state: Tensor, sequences: tuple[Tensor, ...]) -> Tensor:
    """The state after each `step(state, *items)`."""
    if _is_compiled_as_a_loop(state):

        def carry(state: Tensor, items: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
            state = step(state, *items)
            return state, state.clone()

        # In torch 2.11 every input must take a gradient. Otherwise `scan` refuses a sequence, and
        # passes no gradient back through the state. The last sequence takes one.
        zero = 0 * sequences[-1].flatten()[0]
        inputs = tuple(x if x.requires_grad else x + zero for x in sequences)
        return scan(carry, state + zero, inputs)[1]
    states = [state]
    for items in zip(*sequences, strict=True):
        states.append(step(states[-1], *items))
    return torch.stack(states[1:])


def _is_compiled_as_a_loop(state: Tensor) -> bool:
    """Unrolling takes the C++ compiler minutes. A CUDA graph can hold only the unrolled steps."""
    return torch.compiler.is_compiling() and state.is_cpu

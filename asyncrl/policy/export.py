"""A policy as one `torch.export` file, which runs without asyncrl."""

import json
from pathlib import Path
from typing import Any

import torch
from numpy.typing import DTypeLike
from torch import Tensor, nn

from asyncrl.data import Batch, Nest, leaves, map_nest
from asyncrl.envs import masks
from asyncrl.errors import ConfigError
from asyncrl.models import Model
from asyncrl.policy.policy import Policy
from asyncrl.runs.files import FORMAT, replacing
from asyncrl.spaces import blank, choices, map_space

DESCRIPTION = "description.json"


class _Acting(nn.Module):
    def __init__(self, model: Model, names: list[str], masked: bool) -> None:
        super().__init__()
        self.model, self._names, self._masked = model, names, masked

    def forward(self, *arguments: Nest) -> Any:
        inputs = Batch(zip(self._names, arguments, strict=True))
        if self._masked:
            mask = inputs[masks.KEY] if masks.KEY in inputs else inputs.obs[masks.KEY]
            inputs[masks.KEY] = torch.cat([_rows(x) != 0 for _, x in leaves(mask)], 1)
        outputs = self.model.act(inputs, deterministic=True)
        action = self.model.to_env(outputs["action"])
        return (action, outputs["next_state"]) if self.model.state_size else action


def export_policy(policy: Policy, path: Path) -> dict[str, Any]:
    """Write the file, and give the description that is also inside it."""
    model: Any = policy.model.requires_grad_(False)
    for weight in model.parameters():
        weight.data = weight.contiguous()  # Saving warns of any other layout.
    # Two rows, because export takes a size of one to be fixed.
    examples = {"obs": map_nest(torch.from_numpy, blank(model.actor_space, 2))}
    if policy.masked and not masks.in_observation(model.actor_space):
        examples[masks.KEY] = torch.ones(
            2, int(choices(model.action_space).sum()), dtype=torch.bool
        )
    if model.state_size:
        examples["state"] = torch.zeros(2, model.state_size)
    arguments = tuple(examples.values())
    rows = map_nest(lambda _: {0: torch.export.Dim.DYNAMIC}, arguments)
    acting = _Acting(model, list(examples), policy.masked).eval()
    try:
        program = torch.export.export(acting, arguments, dynamic_shapes=(rows,))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"torch.export cannot trace {type(model).__name__}.act: {cause}\n"
            "Write it with tensor operations only, with no `if`, `len` or `.item()` on a tensor. "
            "Or use the policy through asyncrl.load."
        ) from error
    inputs = map_nest(lambda x: _describe(x.numpy().dtype, x.shape[1:]), examples)
    outputs = {"action": map_space(lambda x: _describe(x.dtype, x.shape), model.action_space)}
    if model.state_size:
        outputs["state"] = inputs["state"]
        inputs["state"] += ": zeros at an episode's start, and then the last call's"
    description = {"format": FORMAT, "inputs": inputs, "outputs": outputs}
    with replacing(path) as file:
        torch.export.save(program, file, extra_files={DESCRIPTION: json.dumps(description)})
    return description


def _rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[0], -1)


def _describe(dtype: DTypeLike, shape: tuple[int, ...]) -> str:
    return f"{dtype}[{', '.join(['batch', *map(str, shape)])}]"

"""Saves, finds and reads checkpoints, for training, evaluation and `load`.

A checkpoint holds only tensors and plain values, so it loads without running code and without a
GPU. A numpy array is stored as a dict with its bytes in a tensor.
"""

import contextlib
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from asyncrl.errors import ConfigError, suggest
from asyncrl.runs.files import absolute, check_format, replacing
from asyncrl.runs.migrations import migrate

Checkpoint = dict[str, Any]

FORMAT = 2
_NUMPY = "__numpy__"
_State = TypeVar("_State")


class Checkpoints:
    """A run's `checkpoints` folder: the latest `step-N.pt`, `best.pt`, and callbacks' files."""

    def __init__(self, run: Path) -> None:
        self._folder = run / "checkpoints"

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        self.save_as(checkpoint, f"step-{checkpoint['progress']['env_steps']:09d}")
        for old in list(self.by_step().values())[:-keep]:
            old.unlink()

    def save_best(self, checkpoint: Checkpoint) -> None:
        self.save_as(checkpoint, "best")

    def save_as(self, checkpoint: Checkpoint, *names: str) -> None:
        self._folder.mkdir(exist_ok=True)
        content = _convert(checkpoint, _storing(copies=False)) | {"format": FORMAT}
        for name in names:
            with replacing(self.path_of(name)) as file:
                try:
                    torch.save(content, file)
                except RuntimeError as error:  # torch reports a full disk as a broken archive.
                    is_disk = isinstance(cause := error.__context__, OSError)
                    raise cause if cause and is_disk else error from None

    def path_of(self, name: str) -> Path:
        return self._folder / f"{name}.pt"

    def rewind(self, env_steps: int, config: dict[str, Any]) -> float | None:
        """Prepare to resume from a step. Return the best score so far, if it is still comparable.

        Later checkpoints are renamed, because they would pass for the latest. `best.pt` stays, but
        its score counts only if `config` ranks checkpoints as the config saved in it did.
        """
        for step, path in self.by_step().items():
            if step > env_steps:
                path.rename(path.with_name(f"superseded-{path.name}"))
        with contextlib.suppress(ConfigError):  # There is none, or it is damaged.
            if _ranking((best := read(self.path_of("best")))["config"]) == _ranking(config):
                return best["progress"]["best_score"]
        return None

    def by_step(self, prefix: str = "step") -> dict[int, Path]:
        """The files named `PREFIX-N.pt`, by their number of env steps, oldest first."""
        named = {x: re.fullmatch(rf"{prefix}-(\d+)", x.stem) for x in self._folder.glob("*.pt")}
        return dict(sorted((int(match[1]), path) for path, match in named.items() if match))

    def find(self, choice: str | int | Path = "last") -> Path:
        """The file that `choice` names: `last`, `best`, a number of env steps, or a path."""
        steps = self.by_step()
        known = {str(x): path for x, path in (self.by_step("kept") | steps).items()}
        if steps:
            known["last"] = steps[max(steps)]
        if self.path_of("best").exists():
            known["best"] = self.path_of("best")
        name = str(choice).replace("_", "").lstrip("0") or "0"
        files = [self._folder / str(choice), self._folder / f"{choice}.pt", absolute(str(choice))]
        if path := known.get(name) or next((file for file in files if file.is_file()), None):
            return path
        if not known:
            raise ConfigError(f"{self._folder.parent} has no checkpoint yet.")
        reason = " It needs eval.every or checkpoint.metric." if choice == "best" else ""
        named = [x.stem for x in self._folder.glob("*.pt") if x not in known.values()]
        advice = suggest("", [*known, *named])
        raise ConfigError(f"{self._folder.parent} has no checkpoint {choice}.{reason} {advice}")


def _ranking(config: dict[str, Any]) -> tuple[str, str, object]:
    """The settings that give the best score its meaning."""
    own = config.get("checkpoint", {})
    metric, mode = own.get("metric", "eval/return_mean"), own.get("mode", "max")
    return metric, mode, metric.startswith("eval/") and (config.get("eval", {}).get("env") or None)


def read(path: Path) -> Checkpoint:
    try:
        with zipfile.ZipFile(path) as archive:
            # torch.load does not look at the checksums, and would give wrong weights.
            if archive.testzip():
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:
        others = sorted(other.name for other in path.parent.glob("*.pt") if other != path)
        fix = f"Choose another with --checkpoint: {', '.join(others)}." if others else ""
        raise ConfigError(f"{path} is damaged, or is not a checkpoint. {fix}".strip()) from None
    check_format(checkpoint, path, FORMAT)
    return migrate(_convert(checkpoint, _restored))


def snapshot(state: _State) -> _State:
    """Copy a state to the CPU, so that further training does not change the copy."""
    return _convert(_convert(state, _storing(copies=True)), _restored)


def _convert(value: object, leaf: Callable[[object], object]) -> Any:
    """Rebuild nested dicts, lists, tuples and sets with `leaf` applied to each value in them."""
    if isinstance(value, dict) and _NUMPY not in value:
        return {_convert(key, _key): _convert(x, leaf) for key, x in value.items()}
    if isinstance(value, list | tuple):
        items = [_convert(x, leaf) for x in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, set | frozenset):
        return {_convert(x, _key) for x in value}
    return leaf(value)


def _key(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else _storable(value)


def _storing(copies: bool) -> Callable[[object], object]:
    """Make a `_storable` that copies a tensor once, even if the tensor has several names.

    Without `copies`, a tensor on the CPU stays as it is, unless it is a part of a larger one.
    """
    stored: dict[tuple[object, ...], object] = {}

    def store(x: object) -> object:
        if not isinstance(x, torch.Tensor) or x.layout is not torch.strided:
            return _storable(x)
        place = x.device, x.data_ptr() or id(x), x.dtype, x.shape, x.stride()
        if place not in stored:
            stays = not copies and x.is_cpu and x.nbytes == x.untyped_storage().nbytes()
            stored[place] = x.detach() if stays else _storable(x)
        return stored[place]

    return store


def _storable(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OV":
        content = torch.from_numpy(np.frombuffer(bytearray(value.tobytes()), np.uint8))
        scalar = isinstance(value, np.generic)
        return {_NUMPY: content, "dtype": value.dtype.str, "shape": value.shape, "scalar": scalar}
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    raise TypeError(
        f"A checkpoint cannot hold a {type(value).__name__}. A state_dict may have arrays, "
        "tensors, numbers, text, bytes and None, alone or in lists, tuples, sets and dicts."
    )


def _restored(value: object) -> object:
    if not isinstance(value, dict):
        return value
    array = np.ndarray(value["shape"], value["dtype"], value[_NUMPY].numpy())
    return array[()] if value["scalar"] else array

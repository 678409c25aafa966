"""Decides whether the code of a saved run may be executed, and imports that code from the run's
folder. Whatever resumes, loads, evaluates or re-runs a run does so inside `using`."""

import contextlib
import importlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium

from asyncrl import naming
from asyncrl.errors import ConfigError
from asyncrl.runs import Run, index, modules, snapshot
from asyncrl.runs.files import flatten
from asyncrl.runs.secrets import REFERENCE

_SHIPPED = re.compile(
    r"asyncrl\.(PPO|IMPALA|APPO|PQN|DQN|DDPG|TD3|SAC|REDQ|TQC|CrossQ|BC|IQL|TD3BC|GRPO"
    r"|XQC|AlphaZero|AlphaZeroLoop"
    r"|Loop|VectorLoop|MultiAgentLoop|Hindsight|Sequences|envs\.tasks\.(BitFlip|Reach|Recall))"
)
_OF_A_MACHINE = "launcher", "slurm", "network", "transport", "device"


def refusal(owner: str, what: list[str]) -> ConfigError:
    lines = "".join(f"\n  {line if line.isprintable() else repr(line)}" for line in what)
    return ConfigError(
        f"{owner} came from someone else, and this would run:{lines}\n"
        "If you trust it, add --trust, or trust=True in Python."
    )


def check_trusted(run: Run, config: dict[str, object], trust: bool) -> None:
    """Refuse a pulled run that is not trusted, unless it has only our classes and plain values."""
    if trust or not run.pulled_id:
        return
    what = [f"{k}={x}" for k, x in modules.named_code(config) if not _SHIPPED.fullmatch(str(x))]
    for key, value in flatten(config).items():
        # An env may open or run what a text argument names.
        is_argument = key.removeprefix("eval.").startswith("env.kwargs")
        if (is_argument and re.search("['\"]", repr(value))) or REFERENCE.search(f"{key} {value}"):
            what.append(f"{key}={value}")
    code = sorted((run.dir / modules.FOLDER).rglob("*"))
    if what := what + [str(path) for path in code if path.is_file()]:
        raise refusal(str(run.dir), what)


def config_of(run: Run) -> dict[str, Any]:
    """The run's config. A pulled run loses the settings that suited only its publisher."""
    config = run.config
    if run.pulled_id == run.id:
        # `inline` suits any machine, and is what makes a run repeat exactly.
        config = {k: x for k, x in config.items() if k not in _OF_A_MACHINE or x == "inline"}
        if isinstance(config.get("run"), dict):
            config["run"].pop("mlflow", None)
            config["run"].pop("wandb", None)
    return config


def check_trained(run: Run) -> None:
    head = run.head
    if used := head.input("evaluated"):
        raise ConfigError(
            f"{run.dir} holds no policy: it is the {head.kind} of another run. Use rerun, or give "
            f"that run: {index.find(used.id, run.dir) or used.id}"
        )
    if head.kind != "training":
        raise ConfigError(
            f"{run.dir} is a {head.kind} of {head.library}. Use eval, rerun or get_agent."
        )


@contextlib.contextmanager
def using(run: Run, trust: bool, saved_code: bool = False) -> Iterator[None]:
    """Within this, the run's modules can be imported.

    The user's current code wins over the run's copy, unless the run is pulled, a re-run or a
    SLURM job, or `saved_code` is asked for.
    """
    check_trusted(run, run.config, trust)
    saved, head = [run.dir / modules.FOLDER], run.head
    saved_code = saved_code or bool(run.pulled_id or head.input("rerun"))
    first = saved * saved_code + snapshot.roots(run.dir / "code")
    with _importing(*([x for x in roots if x.is_dir()] for roots in (first, saved))):
        yield


@contextlib.contextmanager
def _importing(first: list[Path], last: list[Path]) -> Iterator[None]:
    """Put folders at both ends of `sys.path`, and afterwards forget the modules found in them,
    which could otherwise stand in for another run's modules of the same name."""
    names = {path.stem for root in first for path in root.iterdir()}
    shadowed = {
        name: sys.modules.pop(name)
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in names and any(map(modules.is_own, _places(module)))
    }
    path, envs = list(sys.path), dict(gymnasium.registry)
    sys.path[:] = [*map(str, first), *path, *map(str, last)]
    importlib.invalidate_caches()
    try:
        with naming.forgetting(names):
            yield
    finally:
        added = set(map(str, first + last)) - set(path)
        sys.path[:] = [entry for entry in sys.path if entry not in added]
        theirs = {
            name
            for name, module in list(sys.modules.items() if added else ())
            if any(x.is_relative_to(root) for x in _places(module) for root in added)
        }
        for name in theirs:
            del sys.modules[name]
        if theirs:
            gymnasium.registry.update(envs)
        sys.modules.update(shadowed)


def _places(module: object) -> list[Path]:
    spec = getattr(module, "__dict__", {}).get("__spec__")
    return [Path(spec.origin)] if spec and spec.has_location else []

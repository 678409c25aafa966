"""The script that a `Checkout` starts to run a git repository's code. It answers requests on a
pipe, and imports only the standard library, since its environment may not have asyncrl."""

import collections
import glob
import inspect
import json
import os
import pickle
import pkgutil
import runpy
import statistics
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

_ACTS = "act", "predict", "compute_single_action", "__call__"
_T = TypeVar("_T")
_WINDOW = 100
_RETURN = "_asyncrl_return"


class Refusal(Exception):
    """The component is described wrongly. The message needs no traceback."""


class Meter:
    """Counts the steps and episodes of each env that `gymnasium.make` gives in this process."""

    def __init__(self, metrics: str) -> None:
        self.first_env: dict[str, object] = {}
        """The first env's id as `env`, and its unregistered arguments as `env_kwargs`."""
        self._metrics, self._pid = Path(metrics), os.getpid()
        self._steps = self._episodes = 0
        self._recent = collections.deque[float](maxlen=_WINDOW)
        self._limit: int | None = None
        self.began = self._written = time.perf_counter()
        try:
            import gymnasium
        except ImportError:
            return
        self._registry = gymnasium.registry
        self._watch(gymnasium.wrappers.OrderEnforcing, gymnasium.wrappers.TimeLimit)

    def _watch(self, inner: Any, outer: Any) -> None:
        """Patch the two wrappers that `gymnasium.make` adds: `inner` always, `outer` mostly."""
        step, reset, limited_step, limited_reset = inner.step, inner.reset, outer.step, outer.reset

        def counted_step(env: Any, action: Any) -> Any:
            result, state = step(env, action), vars(env.unwrapped)
            self._steps += 1
            state[_RETURN] = state.get(_RETURN, 0.0) + float(result[1])
            return self._ended(env, result)

        def counted_reset(env: Any, **options: Any) -> Any:
            vars(env.unwrapped).pop(_RETURN, None)  # An abandoned episode has no score.
            self.first_env = self.first_env or self._describe(env.unwrapped.spec)
            return reset(env, **options)

        def noted_reset(env: Any, **options: Any) -> Any:
            self._limit = min(self._limit or sys.maxsize, env._max_episode_steps)
            return limited_reset(env, **options)

        inner.step, inner.reset, outer.reset = counted_step, counted_reset, noted_reset
        outer.step = lambda env, action: self._ended(env, limited_step(env, action))

    def _describe(self, spec: Any) -> dict[str, object]:
        if not (usual := spec and self._registry.get(spec.id)):
            return {}
        given = {k: x for k, x in spec.kwargs.items() if repr(x) != repr(usual.kwargs.get(k))}
        given.pop("render_mode", None)
        if self._limit != usual.max_episode_steps:
            given["max_episode_steps"] = self._limit or -1
        return {"env": spec.id, "env_kwargs": json.loads(json.dumps(given, default=_plain))}

    def write(self) -> dict[str, object]:
        """Append the figures so far to the run's metrics.jsonl, and return them."""
        self._written = time.perf_counter()
        row: dict[str, object] = {"seconds": self._written - self.began}
        if self._steps and os.getpid() == self._pid:
            row |= {"env_steps": self._steps, "episodes": self._episodes}
            row["return_mean"] = statistics.fmean(self._recent) if self._recent else None
            with self._metrics.open("a") as file:
                file.write(json.dumps(row).replace("NaN", "null") + "\n")
        return row

    def _ended(self, env: Any, result: Any) -> Any:
        if (result[2] or result[3]) and _RETURN in vars(env.unwrapped):
            self._episodes += 1
            self._recent.append(vars(env.unwrapped).pop(_RETURN))
            now = time.perf_counter()
            if now - self._written > min(30, (now - self.began) / 100 + 0.02):
                self.write()
        return result


class Host:
    """`Checkout.ask` calls the public methods. `component` is an entry of components.yaml."""

    agent: Any
    env: Any

    def import_path(self) -> list[str]:
        return sys.path

    def script(
        self, component: dict[str, Any], words: list[str], metrics: str
    ) -> dict[str, object]:
        if not (path := Path(component["script"])).is_file():
            raise Refusal(f"The repository has no script {path}.")
        sys.argv, meter = [str(path), *words], Meter(metrics)
        sys.path.insert(0, str(path.parent.absolute()))
        try:
            runpy.run_path(str(path.absolute()), run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise RuntimeError(f"{path} exited with {stop.code!r}.") from None
        return meter.write() | meter.first_env

    def call(
        self,
        component: dict[str, Any],
        args: list[object],
        method_args: list[object],
        metrics: str,
        named: dict[str, list[str]],
    ) -> dict[str, object]:
        """Build a class, call its method and save it. `named` lists the keys that the user gave."""
        meter, cls = Meter(metrics), _find(component["class"])
        if not hasattr(cls, component["method"]):
            raise Refusal(f"{component['class']} has no method {component['method']}.")
        agent = _apply(cls, args, component.get("arguments", {}), named.get("arguments", []))
        meter.began = time.perf_counter()
        method = getattr(agent, component["method"])
        arguments = component.get("method_arguments", {})
        result = _apply(method, method_args, arguments, named.get("method_arguments", []))
        figures, file = meter.write(), component.get("file", "agent")
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        if hasattr(agent, "save"):
            agent.save(file)
        elif "load" not in component or not Path(file).exists():
            try:
                Path(file).write_bytes(pickle.dumps(agent))
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                print(f"warning: the object is not saved: {error}", file=sys.stderr)
        plain = isinstance(result, str | int | float)
        return figures | meter.first_env | ({"result": result} if plain else {})

    def load(self, component: dict[str, Any], file: str | None) -> None:
        file = file or component.get("file", "agent")
        if "file" in component and not any(Path().glob(f"{glob.escape(file)}*")):
            raise Refusal(f"There is no {file} to load. Check `file:` and `versions:`.")
        if "script" in component:
            sys.path.append(str(Path(component["script"]).parent.absolute()))
        if "load" in component:
            self.agent = _find(component["load"])(file)
        elif "class" in component and hasattr(cls := _find(component["class"]), "load"):
            self.agent = cls.load(file)
        elif "class" in component:
            self.agent = pickle.loads(Path(file).read_bytes())
        else:
            raise Refusal("A script's component needs `load:` and `file:` to be an agent.")
        names = [component["act"]] if "act" in component else _ACTS
        if not (acts := [getattr(self.agent, x) for x in names if hasattr(self.agent, x)]):
            raise Refusal(f"The agent has no method {' or '.join(names)}. Name one with `act:`.")
        self._act, self._paired = acts[0], getattr(acts[0], "__name__", "") == "predict"
        self._takes = inspect.signature(self._act).parameters
        self._state: object = None
        """A recurrent agent's state, which its `predict` returns beside the action."""

    def act(self, obs: object, deterministic: bool) -> object:
        offered: dict[str, object] = {"deterministic": deterministic}
        if self._state is not None:
            offered["state"] = self._state
        action = self._act(obs, **{key: x for key, x in offered.items() if key in self._takes})
        if not (self._paired and isinstance(action, tuple)):
            return action
        self._state = action[1] if len(action) == 2 else None
        return action[0]

    def forget(self) -> None:
        self._state = None
        getattr(self.agent, "reset", lambda: None)()

    def make_env(self, name: str, options: dict[str, object]) -> tuple[object, ...]:
        if all(map(str.isidentifier, name.split("."))) and "." in name:
            self.env = _find(name)(**options)
        else:
            try:
                self.env = _find("gymnasium.make")(name, **options)
            except _find("gymnasium.error.Error") as error:
                raise Refusal(f"The env {name} cannot be made: {error}") from None
        return self.env.observation_space, self.env.action_space, dict(self.env.metadata)

    def on_env(self, method: str, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        return getattr(self.env, method)(*args, **kwargs)


def _plain(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        hint = "If a package is missing, install it, or add --venv (venv=True)."
        raise Refusal(f"{path} cannot be imported: {error}. {hint}") from None


def _apply(
    function: Callable[..., _T], args: list[object], kwargs: dict[str, object], named: list[str]
) -> _T:
    """Call a function. An argument by position replaces a default, but not a key in `named`."""
    signature = inspect.signature(function)
    try:
        given = signature.bind_partial(*args).arguments
        kwargs = {key: x for key, x in kwargs.items() if key in named or key not in given}
        signature.bind(*args, **kwargs)
    except TypeError as error:
        takes = ", ".join(signature.parameters)
        raise Refusal(f"{function.__qualname__}: {error}. It takes: {takes}.") from None
    return function(*args, **kwargs)


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, 9)


def main() -> None:
    connection, host = Connection(int(sys.argv[1])), Host()
    os.set_inheritable(connection.fileno(), False)
    threading.Thread(target=_die_with, args=[int(sys.argv[2])], daemon=True).start()
    sys.path[:0] = [str(x) for x in (Path.cwd(), Path.cwd() / "src") if x.is_dir()]
    while True:
        try:
            name, args = connection.recv()
        except EOFError:
            return
        try:
            connection.send(("done", getattr(host, name)(*args)))
        except Refusal as error:
            connection.send(("refused", str(error)))
        except Exception:
            connection.send(("failed", traceback.format_exc()))


if __name__ == "__main__":
    main()

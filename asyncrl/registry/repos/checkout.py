"""Unpacks a git repository's code into a temporary folder, and starts the process (child.py) that
runs it. `Repo` and `get_agent` call such code only through here. This is not a sandbox."""

import contextlib
import hashlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import venv
import weakref
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

import gymnasium
import numpy as np

from asyncrl.data import Nest
from asyncrl.errors import ConfigError, PartFailed
from asyncrl.registry.repos import child
from asyncrl.registry.web.client import TOKEN
from asyncrl.runs import artifacts, index
from asyncrl.runs.files import exclusively
from asyncrl.runs.secrets import scrub


class Checkout:
    """One unpacked copy and its process. `ask` calls a method of `child.Host` in the process."""

    def __init__(
        self,
        archive: Path,
        config: dict[str, Any],
        overlay: Path | None = None,
        log: Path | None = None,
        quiet: bool = True,
    ) -> None:
        """`overlay` has files to add to the archive's. Output goes to `log`, or else to stderr."""
        stack = contextlib.ExitStack()
        self.close = weakref.finalize(self, stack.close)
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="asyncrl-")))
        _extract(archive, self.folder)
        python = _environment(archive, config["requirements"]) if config["venv"] else sys.executable
        if overlay and overlay.is_dir():
            shutil.copytree(overlay, self.folder, dirs_exist_ok=True)
        self._connection, theirs = multiprocessing.Pipe()
        hidden = (TOKEN, "PYTHONPATH") if config["venv"] else (TOKEN,)
        with theirs:
            self._process = subprocess.Popen(
                [python, "-PuB", child.__file__, str(theirs.fileno()), str(os.getpid())],
                cwd=self.folder,
                env={"SDL_VIDEODRIVER": "dummy"}
                | {k: x for k, x in os.environ.items() if k not in hidden},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE if log else 2,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        if log:
            copier = threading.Thread(
                target=_copy, args=(self._process.stdout, log, quiet), daemon=True
            )
            copier.start()
            stack.callback(copier.join, 5)
        stack.callback(_end, self._process, self._connection)
        self._lock = threading.Lock()

    def ask(self, name: str, *args: object) -> Any:
        with self._lock:
            try:
                self._connection.send((name, args))
                verdict, reply = self._connection.recv()
            except (EOFError, OSError):
                raise PartFailed(
                    f"The repository's process ended, with {self._process.wait()}."
                ) from None
            except KeyboardInterrupt:
                self.stop()  # Or the next question would get this one's answer.
                raise
        if verdict != "done":
            raise (ConfigError if verdict == "refused" else PartFailed)(scrub(reply))
        return reply

    def stop(self) -> None:
        """End the process, and keep the folder."""
        _end(self._process, self._connection)


class HostedPolicy:
    """An agent that is loaded in a checkout's process, from `file` or else its usual file."""

    def __init__(
        self, checkout: Checkout, component: Mapping[str, object], file: str | None = None
    ):
        self.checkout = checkout
        checkout.ask("load", component, file)

    def act(self, obs: Nest, deterministic: bool) -> Nest:
        # What is typed at a prompt is a list, and agents expect what their env gives.
        obs = np.asarray(obs) if isinstance(obs, list) else obs
        return self.checkout.ask("act", obs, deterministic)

    def reset(self) -> None:
        self.checkout.ask("forget")


class HostedEnv(gymnasium.Env[Nest, Nest]):
    """An env that is made in a checkout's process, since the repository may define it."""

    def __init__(
        self, checkout: Checkout, name: str, kwargs: dict[str, object], render: bool
    ) -> None:
        self._checkout, self.render_mode = checkout, "rgb_array" if render else None
        options = kwargs | ({"render_mode": self.render_mode} if render else {})
        self._name = f"{name} {kwargs}" if kwargs else name
        made = checkout.ask("make_env", name, options)
        self.observation_space, self.action_space, self.metadata = made

    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[Nest, dict[str, Any]]:
        return self._checkout.ask("on_env", "reset", (), {"seed": seed, "options": options})

    def step(self, action: Nest) -> Nest:
        return self._checkout.ask("on_env", "step", (action,), {})

    def render(self) -> Any:
        return self._checkout.ask("on_env", "render", (), {})

    def close(self) -> None:
        self._checkout.close()

    def __repr__(self) -> str:
        return f"<HostedEnv {self._name}>"

    __str__ = __repr__


def _extract(archive: Path, folder: Path) -> None:
    def within(member: tarfile.TarInfo, target: str) -> tarfile.TarInfo | None:
        try:
            return tarfile.data_filter(member, target)
        except (tarfile.AbsoluteLinkError, tarfile.LinkOutsideDestinationError):
            return None  # Repositories often link to data on their author's machine.

    try:
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter=within)
    except tarfile.TarError as error:
        raise ConfigError(f"{archive} cannot be unpacked: {error}") from None


def _environment(archive: Path, requirements: list[str] | None) -> str:
    """Return the Python of a virtual environment for this code, which is made on first use."""
    key = repr([artifacts.describe(archive).sha256, requirements, sys.version])
    home = index.home() / "venvs" / hashlib.sha256(key.encode()).hexdigest()[:16]
    with exclusively(home):
        if not (home / "ready").exists():
            print(f"Making a virtual environment in {home}.", file=sys.stderr)
            venv.create(home, clear=True, symlinks=True)
            _extract(archive, source := home / "source")
            listed = ["-r", "requirements.txt"] * (source / "requirements.txt").exists()
            packaged = any((source / name).exists() for name in ("setup.py", "pyproject.toml"))
            wanted = (listed or ["."] * packaged) if requirements is None else requirements
            pip = [sys.executable, "-Pm", "pip", "--python", str(home), "install", "--quiet"]
            if wanted and subprocess.run([*pip, *wanted], cwd=source, stdout=2).returncode:
                raise ConfigError(
                    f"pip could not install {scrub(' '.join(wanted))}. List what the code needs "
                    "under `requirements:` in a components.yaml."
                )
            (home / "ready").touch()
    return str(home / "bin/python")


def _copy(output: IO[bytes], log: Path, quiet: bool) -> None:
    log.parent.mkdir(exist_ok=True)
    with output, log.open("a", buffering=1, encoding="utf-8") as file:
        for line in output:
            file.write(text := scrub(line.decode(errors="replace")))
            if not quiet:
                print(text, end="", flush=True)


def _end(process: subprocess.Popen[bytes], connection: Connection) -> None:
    """Give the process a moment to close its files, and then kill it and all that it started."""
    if not connection.closed:
        connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(3)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

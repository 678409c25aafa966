"""`asyncrl ui`: MLflow's own UI, on a store that is kept in step with the local runs."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import httpx

from asyncrl.errors import ConfigError, PartFailed
from asyncrl.extras import check_installed
from asyncrl.launch.launcher import Interrupt
from asyncrl.runs import index, mlflow
from asyncrl.runs.folder import locked
from asyncrl.runs.record import Head
from asyncrl.runs.run import heads

_SECONDS_PER_SYNC = 5


def show(port: int) -> None:
    check_installed("mlflow", "asyncrl ui")
    try:
        with socket.create_server(("127.0.0.1", port)) as free:
            port = free.getsockname()[1]
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Port {port} is not free ({error}). Choose another --port.") from None
    (folder := index.home() / "mlflow").mkdir(parents=True, exist_ok=True)
    url, log = f"http://127.0.0.1:{port}", folder / "server.log"
    options = f"server --host 127.0.0.1 --port {port} --workers 1"
    options += " --backend-store-uri sqlite:///mlflow.db --artifacts-destination artifacts"
    settings = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with locked(folder, busy="is already shown by another asyncrl ui."), Interrupt() as interrupt:
        with log.open("w") as output:
            server = subprocess.Popen(
                [sys.executable, "-m", "mlflow", *options.split()],
                cwd=folder,
                env=os.environ | settings,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            print("Starting MLflow.", flush=True)
            client, sent, said, due = mlflow.connect(url), dict[Path, Head](), False, 0.0
            while not interrupt.requested:
                if server.poll() is not None:
                    raise PartFailed(f"MLflow has stopped. Its output is in {log}.")
                if time.monotonic() > due and _is_up(url):
                    _sync(functools.partial(mlflow.sync, client), sent)
                    due = time.monotonic() + _SECONDS_PER_SYNC
                    if not said:
                        print(f"{len(sent)} runs are at {url} until you press Ctrl-C.", flush=True)
                    said = True
                time.sleep(0.2)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _is_up(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.HTTPError:
        return False


def _sync(send: Callable[[Path], None], sent: dict[Path, Head]) -> None:
    for head, folder in heads():
        if sent.get(folder) != head and not Interrupt.pending():
            sent[folder] = head
            try:
                send(folder)
            except Exception as error:  # One run that MLflow refuses must not hide the others.
                print(f"warning: {folder} is left out: {error}", file=sys.stderr)

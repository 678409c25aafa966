"""Sends a run's settings and metrics to Weights & Biases under the run's own id, for `run.wandb`
and `asyncrl runs mirror --wandb`."""

import contextlib
import hashlib
import os
import re
import shlex
import sys
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote

import msgspec

from asyncrl.errors import ConfigError
from asyncrl.extras import require
from asyncrl.runs import mirror
from asyncrl.runs.files import absolute, replacing
from asyncrl.runs.metrics import Row
from asyncrl.runs.run import Run
from asyncrl.runs.secrets import scrub

_EXIT_CODES = {"finished": 0, "interrupted": 255}
_SETTINGS = {
    # These would describe the mirror's process, and send a command line and a git URL unscrubbed.
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
    # A link that leads out of the run folder would break when that is copied.
    "symlink": False,
    "silent": True,
}


def check_project(project: str, key: str) -> None:
    if not re.fullmatch(r"([\w.-]+/)?[^/\\#?%:]{1,128}", project) or scrub(project) != project:
        raise ConfigError(
            f"{key} must be a W&B project, as PROJECT or ENTITY/PROJECT. A server's URL goes in "
            "WANDB_BASE_URL, and a login in WANDB_API_KEY."
        )


def mirroring(folder: Path, project: str | None) -> contextlib.AbstractContextManager[None]:
    return mirror.in_process(__name__, folder, project, option="--wandb", name="W&B")


def send(folder: Path, project: str) -> str:
    """Send a run once, and return a sentence that tells the user where to find it."""
    wandb, view = _library(), Mirror(folder, project)
    try:
        view.sync(ended=True)
    except (wandb.Error, TimeoutError) as error:
        raise ConnectionError(scrub(f"W&B did not take {folder}: {error}")) from None
    return view.advice


class Mirror:
    """Sends what W&B lacks. W&B's history only grows, so rows that a resume undoes stay in it.

    The ledger, a file beside W&B's own, has a digest of each row that has been sent.
    """

    def __init__(self, folder: Path, project: str) -> None:
        self._run, self._project = Run(folder), project
        self._root = absolute(os.environ.get("WANDB_DIR") or folder / "logs")
        self._ledger = self._root / "wandb" / f"{self._run.id}-{quote(project, safe='')}.sent"
        self._remote: Any = None
        self._sent: list[str] = []
        self._plotted = {"env_steps"}
        self._config: dict[str, object] = {}
        self._summary: dict[str, object] = {}

    @property
    def advice(self) -> str:
        """A sentence that says where the run can be found, once `sync` has been called."""
        if self._remote.offline:
            return f"To upload it: {shlex.join(['wandb', 'sync', self._remote.sync_dir])}"
        return "WANDB_MODE is disabled." if self._remote.disabled else f"See {self._remote.url}"

    def sync(self, ended: bool) -> None:
        """Send what is new. If `ended`, also close the W&B run and wait until all has arrived."""
        config, summary = scrub(self._run.config), scrub(self._run.summary)
        rows = {_digest(row): mirror.numbers(row) for row in mirror.rows_of(self._run)}
        if self._remote is None:
            self._open(list(rows))
        remote, known = self._remote, set(self._sent)
        if config != self._config:
            remote.config.update(config, allow_val_change=True)
        new = {digest: row for digest, row in rows.items() if digest not in known}
        for digest, row in new.items():
            self._plot(row)
            remote.log(row, step=len(self._sent), commit=True)
            self._sent.append(digest)
        if new or summary != self._summary:  # After the rows, which overwrite it.
            remote.summary.update({key: x for key, x in summary.items() if key != "format"})
        self._config, self._summary = config, summary
        # A server says which rows arrived. Offline, they are only sure once the file is closed.
        if new and not (remote.offline or remote.disabled):
            self._remember()
        if ended:
            remote.finish(exit_code=_EXIT_CODES.get(summary["status"], 1))
            if remote.offline:
                self._remember()

    def _open(self, digests: list[str]) -> None:
        wandb, head = _library(), self._run.head
        entity, _, project = self._project.rpartition("/")
        self._ledger.parent.mkdir(parents=True, exist_ok=True)
        sent = self._ledger.read_text().split() if self._ledger.exists() else []
        remote = wandb.init(
            entity=entity or None,
            project=project,
            id=head.id,
            resume="allow",
            name=scrub(head.name),
            job_type=head.kind,
            dir=self._root,
            settings=_SETTINGS,
        )
        if not remote.offline:
            # Rows that were sent from another copy of the folder are taken to be its first.
            known, count = set(sent), remote.step
            sent = [*sent, *(x for x in digests if x not in known), *"-" * count][:count]
        self._remote, self._sent = remote, sent

    def _plot(self, row: Row) -> None:
        """Tell W&B to plot each metric against env steps, and an evaluation at its weights'
        step."""
        for key in row.keys() - self._plotted:
            late = key.startswith("eval/") and key != "eval/env_steps" and "eval/env_steps" in row
            if "*" not in key:  # W&B would take it for a pattern.
                self._remote.define_metric(key, "eval/env_steps" if late else "env_steps")
            self._plotted.add(key)

    def _remember(self) -> None:
        with replacing(self._ledger, durable=False) as file:
            file.write("\n".join(self._sent).encode())


def _library() -> ModuleType:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_INIT_TIMEOUT", "20")
    # By default it waits for ever for a server that has gone.
    os.environ.setdefault("WANDB_FINISH_TIMEOUT", "120")
    os.environ.setdefault("WANDB_FINISH_TIMEOUT_RAISES", "true")
    return require("wandb", "Weights & Biases")


def _digest(row: Row) -> str:
    return hashlib.sha256(msgspec.json.encode(row)).hexdigest()[:16]


if __name__ == "__main__":
    sys.exit(not mirror.follow(Mirror(Path(sys.argv[1]), sys.argv[2]).sync, "W&B"))

"""Weights & Biases' view of a run folder. The W&B run has the same id as ours."""

import contextlib
import hashlib
import os
import re
import shlex
import sys
from pathlib import Path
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
    """Mirror a run once. Gives a sentence on where it is."""
    wandb, view = _library(), Mirror(folder, project)
    try:
        view.sync(ended=True)
    except (wandb.Error, TimeoutError) as error:
        raise ConnectionError(scrub(f"W&B did not take {folder}: {error}")) from None
    return view.advice


class Mirror:
    """Sends what W&B lacks. Its history only grows, so rows that a resume takes back stay in it.

    A file beside W&B's own has a digest of each row of that history, to tell which are new.
    """

    def __init__(self, folder: Path, project: str) -> None:
        self._run, self._project = Run(folder), project
        self._root = absolute(os.environ.get("WANDB_DIR") or folder / "logs")
        self._ledger = self._root / "wandb" / f"{self._run.id}-{quote(project, safe='')}.sent"
        self._theirs: Any = None
        self._sent: list[str] = []
        self._plotted = {"env_steps"}
        self._config: dict[str, Any] = {}
        self._summary: dict[str, Any] = {}

    @property
    def advice(self) -> str:
        """Where the run is, after a `sync`."""
        if self._theirs.offline:
            return f"To upload it: {shlex.join(['wandb', 'sync', self._theirs.sync_dir])}"
        return "WANDB_MODE is disabled." if self._theirs.disabled else f"See {self._theirs.url}"

    def sync(self, ended: bool) -> None:
        """If `ended`, it also closes the W&B run, and waits until that has been sent."""
        config, summary = scrub(self._run.config), scrub(self._run.summary)
        rows = {_digest(row): mirror.numbers(row) for row in mirror.rows_of(self._run)}
        if self._theirs is None:
            self._open(list(rows))
        theirs, known = self._theirs, set(self._sent)
        if config != self._config:
            theirs.config.update(config, allow_val_change=True)
        new = {digest: row for digest, row in rows.items() if digest not in known}
        for digest, row in new.items():
            self._plot(row)
            theirs.log(row, step=len(self._sent), commit=True)
            self._sent.append(digest)
        if new or summary != self._summary:  # After the rows, which overwrite it.
            theirs.summary.update({key: x for key, x in summary.items() if key != "format"})
        self._config, self._summary = config, summary
        # A server says which rows arrived. Offline, they are only sure once the file is closed.
        if new and not (theirs.offline or theirs.disabled):
            self._remember()
        if ended:
            theirs.finish(exit_code=_EXIT_CODES.get(summary["status"], 1))
            if theirs.offline:
                self._remember()

    def _open(self, digests: list[str]) -> None:
        wandb, head = _library(), self._run.head
        entity, _, project = self._project.rpartition("/")
        self._ledger.parent.mkdir(parents=True, exist_ok=True)
        sent = self._ledger.read_text().split() if self._ledger.exists() else []
        theirs = wandb.init(
            entity=entity or None,
            project=project,
            id=head.id,
            resume="allow",
            name=scrub(head.name),
            job_type=head.kind,
            dir=self._root,
            settings=_SETTINGS,
        )
        if not theirs.offline:
            # Rows that were sent from another copy of the folder are taken to be its first.
            known, count = set(sent), theirs.step
            sent = [*sent, *(x for x in digests if x not in known), *"-" * count][:count]
        self._theirs, self._sent = theirs, sent

    def _plot(self, row: Row) -> None:
        """Against env steps. An evaluation stands at the step of its weights."""
        for key in row.keys() - self._plotted:
            late = key.startswith("eval/") and key != "eval/env_steps" and "eval/env_steps" in row
            if "*" not in key:  # W&B would take it for a pattern.
                self._theirs.define_metric(key, "eval/env_steps" if late else "env_steps")
            self._plotted.add(key)

    def _remember(self) -> None:
        with replacing(self._ledger, durable=False) as file:
            file.write("\n".join(self._sent).encode())


def _library() -> Any:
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

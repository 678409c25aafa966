"""Sends a run's settings, metrics and files to an MLflow server, for `run.mlflow`, `asyncrl ui` and
`asyncrl runs mirror`. The MLflow run's own tags record how much has been sent."""

import contextlib
import datetime
import hashlib
import os
import re
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import msgspec

from asyncrl.errors import ConfigError
from asyncrl.extras import require
from asyncrl.runs import mirror, record, tracking
from asyncrl.runs.files import flatten
from asyncrl.runs.run import Run
from asyncrl.runs.secrets import scrub

if TYPE_CHECKING:
    import mlflow

_STATUS = {"running": "RUNNING", "finished": "FINISHED", "interrupted": "KILLED"}
_KIND = {"mlflow.experimentKind": "custom_model_development"}
"""Without this tag, MLflow's UI opens on its pages for language models."""


def check_url(url: str, key: str) -> None:
    if urlsplit(url).scheme not in ("http", "https") or scrub(url) != url:
        raise ConfigError(
            f"{key} must be a plain URL such as http://mlflow.example.org:5000. A login goes in "
            "MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
        )


def connect(uri: str) -> "mlflow.MlflowClient":
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # The next sync is the retry.
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    return require("mlflow", "MLflow").MlflowClient(uri)


def sync(client: "mlflow.MlflowClient", folder: Path) -> None:
    """Send what the server lacks of a run. Each env has one MLflow experiment."""
    from mlflow.entities import Metric

    own = (run := Run(folder)).record
    config, rows = scrub(flatten(run.config)), mirror.rows_of(run)
    name = (own.env or own.library)[:250]
    known = client.get_experiment_by_name(name)
    experiment = known.experiment_id if known else client.create_experiment(name, tags=_KIND)
    began = int(datetime.datetime.fromisoformat(own.created).timestamp() * 1000)
    remote = next(iter(client.search_runs([experiment], f"tags.`asyncrl.id` = '{own.id}'")), None)
    sent = int(remote.data.tags.get("asyncrl.sent", "0").split()[0]) if remote else 0
    times = [row.get("seconds") for row in rows[sent - 1 :]]
    if remote and sent and remote.data.metrics.get("seconds") not in times:
        # A resume has removed rows, which MLflow cannot do. Keep its run, and start another.
        client.update_run(remote.info.run_id, "KILLED", f"{own.name[:230]} (superseded)")
        client.set_tag(remote.info.run_id, "asyncrl.id", f"superseded-{own.id}")
        remote, sent = None, 0
    remote = remote or client.create_run(experiment, began, _tags(own), own.name[:250])
    id = remote.info.run_id
    _send_settings(client, remote, {_key(key): str(x)[:6000] for key, x in config.items()})
    if len(rows) > sent or "asyncrl.sent" not in remote.data.tags:
        metrics = [
            Metric(_key(key), x, began + int(1000 * row.get("seconds", 0)), row["env_steps"])
            for row in rows[sent:]
            for key, x in mirror.numbers(row).items()
        ]
        client.log_batch(id, metrics)
        client.set_tag(id, "asyncrl.sent", len(rows))
    status = _STATUS.get(own.outcome.status, "FAILED")
    if status != "RUNNING" and remote.data.tags.get("asyncrl.files") != _digest(own):
        own.artifacts = own.artifacts or tracking.hashed(folder).artifacts
        for path in map(Path, [*own.artifacts, record.NAME]):
            if (folder / path).is_file():
                client.log_artifact(id, str(folder / path), os.path.dirname(path) or None)  # noqa: PTH120
        client.set_tag(id, "asyncrl.files", _digest(run.record))
    if status == "RUNNING" != remote.info.status:
        client.update_run(id, status)
    elif status != remote.info.status:
        took = 0 if own.kind == "evaluation" else own.outcome.seconds or 0
        client.set_terminated(id, status, began + int(1000 * took))


def _send_settings(
    client: "mlflow.MlflowClient", remote: "mlflow.entities.Run", settings: dict[str, str]
) -> None:
    """MLflow never changes a parameter, so a setting that a resume has changed becomes a tag."""
    from mlflow.entities import Param, RunTag

    first, tags = remote.data.params, remote.data.tags
    new = [Param(key, x) for key, x in settings.items() if key not in first]
    now = {key: tags.get(_key(f"now.{key}"), x) for key, x in first.items()}
    changed = [RunTag(_key(f"now.{k}"), x) for k, x in settings.items() if now.get(k, x) != x]
    if new or changed:
        client.log_batch(remote.info.run_id, params=new, tags=changed)


def mirroring(folder: Path, url: str | None) -> contextlib.AbstractContextManager[None]:
    return mirror.in_process(__name__, folder, url, option="--to", name=str(url))


def _tags(own: record.Record) -> dict[str, str]:
    tags = {"asyncrl.id": own.id, "asyncrl.kind": own.kind, "asyncrl.library": own.library}
    tags |= {_key(f"asyncrl.input.{each.role}"): each.id for each in own.inputs}
    for start in own.starts[:1]:
        tags["mlflow.source.name"] = shlex.join(start.command)[:5000]
        if start.code.commit:
            tags["mlflow.source.git.commit"] = start.code.commit
    return tags


def _key(name: str) -> str:
    return re.sub(r"[^\w ./-]|^[./]|\.\.|//|/$", "_", name)[:250]


def _digest(content: record.Record) -> str:
    return hashlib.sha256(msgspec.json.encode(content)).hexdigest()


if __name__ == "__main__":
    folder, client = Path(sys.argv[1]), connect(url := sys.argv[2])
    sys.exit(not mirror.follow(lambda _: sync(client, folder), url))

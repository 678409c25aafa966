"""The registry's pages. They have no scripts, and the templates escape every value."""

import io
import re
import shlex
from pathlib import PurePosixPath
from typing import Annotated, Any

import jinja2
import msgspec
from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse, HTMLResponse

from asyncrl.registry.web.database import Database
from asyncrl.runs import curves
from asyncrl.runs.modules import FOLDER
from asyncrl.runs.provenance import PATCH
from asyncrl.runs.record import Record

_ROWS = 50
_LARGEST_SHOWN = 200_000
_LARGEST_PLOTTED = 50_000_000
_MEDIA = {".mp4": "video/mp4", ".webm": "video/webm", ".gif": "image/gif"}

Page = Annotated[int, Query(ge=1, le=10**9)]


def pages(database: Database) -> APIRouter:
    router = APIRouter()
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    templates.filters |= {"number": _number, "command": shlex.join}

    def render(name: str, **values: Any) -> Response:
        return HTMLResponse(templates.get_template(f"{name}.html").render(values, rows=_ROWS))

    def find(id: str) -> Record:
        if not (found := database.get(id)):
            raise HTTPException(404, "There is no such run.")
        return found

    def content(run: Record, path: str, limit: int) -> bytes:
        artifact = run.artifacts.get(path)
        fits = artifact and artifact.size <= limit
        return database.path(artifact.sha256).read_bytes() if artifact and fits else b""

    def trained(run: Record) -> Record:
        used = run.input("evaluated")
        return (used and database.get(used.id)) or run

    @router.get("/")
    def home(page: Page = 1) -> Response:
        runs = database.heads(_ROWS + 1, (page - 1) * _ROWS)
        return render("home", envs=database.envs(), runs=runs, page=page)

    @router.get("/leaderboard")
    def leaderboard(env: str, page: Page = 1) -> Response:
        runs = database.leaderboard(env, _ROWS + 1, (page - 1) * _ROWS)
        return render("leaderboard", env=env, runs=runs, page=page)

    @router.get("/runs/{id}")
    def run_page(id: str, request: Request) -> Response:
        run = find(id)
        users = database.users_of(run.id, _ROWS)
        filmed = [run, *(find(x.id) for x in users if x.kind == "evaluation")]
        videos = (
            (each.id, path)
            for each in filmed
            for path in sorted(each.artifacts, reverse=True)
            if PurePosixPath(path).suffix in _MEDIA
        )
        return render(
            "run",
            run=run,
            inputs=[(each, database.get(each.id)) for each in run.inputs],
            users=users,
            plotted="metrics.jsonl" in trained(run).artifacts,
            video=next(videos, None),
            config=content(run, "config.yaml", _LARGEST_SHOWN).decode(errors="replace"),
            pull=["asyncrl", "pull", run.id, "--from", str(request.base_url).rstrip("/")],
        )

    @router.get("/runs/{id}/code")
    def code_page(id: str) -> Response:
        run = find(id)
        names = [x for x in run.artifacts if x == PATCH or x.startswith(f"{FOLDER}/")]
        files = {x: content(run, x, _LARGEST_SHOWN * (i < _ROWS)) for i, x in enumerate(names)}
        texts = {name: x.decode(errors="replace") for name, x in files.items()}
        return render("code", run=run, files=texts, commit_url=_commit_url)

    @router.get("/runs/{id}/curve.png")
    def curve(id: str) -> Response:
        try:
            lines = content(trained(find(id)), "metrics.jsonl", _LARGEST_PLOTTED)
            rows = msgspec.json.Decoder(dict).decode_lines(lines)
        except msgspec.DecodeError:
            rows = []
        series = {"training": "return_mean", "evaluation": "eval/return_mean"}
        found = {name: [curves.points(rows, "env_steps", key)] for name, key in series.items()}
        curves.draw(found, "env_steps", "mean return").savefig(image := io.BytesIO(), format="png")
        return Response(image.getvalue(), media_type="image/png")

    @router.get("/runs/{id}/files/{path:path}")
    def file(id: str, path: str) -> Response:
        if not (artifact := find(id).artifacts.get(path)):
            raise HTTPException(404, "That run has no such file.")
        stored, name = database.path(artifact.sha256), PurePosixPath(path)
        if name.suffix in _MEDIA:
            return FileResponse(stored, media_type=_MEDIA[name.suffix])
        return FileResponse(stored, media_type="application/octet-stream", filename=name.name)

    return router


def _number(value: float | None, form: str = ",.5g") -> str:
    return "-" if value is None else format(value, form)


def _commit_url(repository: str | None, commit: str | None) -> str | None:
    """GitHub, GitLab and Gitea all have this path."""
    url = re.sub(r"^(?:ssh://)?[\w.-]+@([\w.-]+)[:/]", r"https://\1/", repository or "")
    known = commit and url.startswith(("https://", "http://"))
    return f"{url.removesuffix('.git').rstrip('/')}/commit/{commit}" if known else None

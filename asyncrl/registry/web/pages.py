"""The routes of the registry's HTML pages: lists, leaderboards, comparisons and single runs. The
server includes them. The pages work without scripts, and the templates escape every value."""

import functools
import hashlib
import re
from pathlib import PurePosixPath
from typing import Annotated, Literal
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse

from asyncrl.errors import ConfigError
from asyncrl.registry.web import addresses, comparing, listing, rendering, rows
from asyncrl.registry.web.comparing import Choice, Comparison
from asyncrl.registry.web.database import Database
from asyncrl.registry.web.listing import Search
from asyncrl.registry.web.rendering import ROWS, render
from asyncrl.runs import curves, figures
from asyncrl.runs.modules import FOLDER
from asyncrl.runs.provenance import PATCH

_LARGEST_SHOWN = 200_000
_MEDIA = {".mp4": "video/mp4", ".webm": "video/webm", ".gif": "image/gif"}

Page = Annotated[int, Query(ge=1, le=10**9)]
Chosen = Annotated[Choice, Depends()]
Seeds = Literal["grouped", "apart"]


def pages(database: Database) -> APIRouter:
    router = APIRouter()
    for routes in (_lists, _comparisons, _runs):
        routes(router, database)
    return router


def _lists(router: APIRouter, database: Database) -> None:
    def ticked_runs(choice: Choice) -> list[str]:
        return list(dict.fromkeys(comparing.find(database, x).id for x in choice.run))

    @router.get("/")
    def home(
        request: Request,
        search: Annotated[Search, Depends()],
        choice: Chosen,
        view: Literal["runs", "groups"] = "runs",
        page: Page = 1,
        of: str | None = None,
    ) -> Response:
        """`of` names the search that `page` belongs to. A new search starts at page 1."""
        this_list = hashlib.sha256(repr((search, view)).encode()).hexdigest()[:8]
        total = database.count(search, grouped=view == "groups")
        is_past_the_end = page > 1 and (page - 1) * ROWS >= total
        if of not in (None, this_list) or (is_past_the_end and search.is_narrowed):
            page = 1
        elif is_past_the_end:
            raise HTTPException(404, f"This list has no page {page}.")
        start, runs, groups = (page - 1) * ROWS, list[rows.RunRow](), list[rows.GroupRow]()
        if view == "groups":
            groups = rows.of_groups(database, search, start, ROWS)
        else:
            runs = rows.of_runs(database, database.search(search, ROWS, start))
        shown, ticked = {x.entry.id for x in runs} | {x.id for x in groups}, ticked_runs(choice)
        firsts = {
            x: comparing.members_of(database, x, 1)[0] for x in choice.group if x not in shown
        }
        return render(
            request,
            "home",
            envs=database.envs(),
            search=search,
            this_list=this_list,
            choices=database.choices(),
            sorts=[(key, x.title) for key, x in listing.SORTS.items()],
            view=view,
            runs=runs,
            groups=groups,
            total=total,
            page=page,
            chosen={*ticked, *choice.group},
            other_runs=rows.of_ids(database, [x for x in ticked if x not in shown]),
            other_groups=dict(zip(firsts, rows.of_ids(database, [*firsts.values()]), strict=True)),
        )

    @router.get("/leaderboard")
    def leaderboard(request: Request, env: str, choice: Chosen, page: Page = 1) -> Response:
        heads = database.leaderboard(env, ROWS + 1, (page - 1) * ROWS)
        if not heads and (page > 1 or not database.count(Search(env=env))):
            which = f"{env}, page {page}" if page > 1 else env
            raise HTTPException(404, f"There is no leaderboard of {which}.")
        shown, ticked = [x.id for x in heads[:ROWS]], ticked_runs(choice)
        return render(
            request,
            "leaderboard",
            env=env,
            runs=list(zip(heads, rows.of_ids(database, shown), strict=False)),
            page=page,
            more=len(heads) > ROWS,
            chosen=ticked,
            other_runs=rows.of_ids(database, [x for x in ticked if x not in shown]),
        )


def _comparisons(router: APIRouter, database: Database) -> None:
    def compare(
        choice: Chosen, seeds: Seeds | None = None, metric: str = "return_mean"
    ) -> Comparison:
        return Comparison(database, choice, None if seeds is None else seeds == "apart", metric)

    @router.get("/compare")
    def compare_page(
        request: Request, comparison: Annotated[Comparison, Depends(compare)], choice: Chosen
    ) -> Response:
        link = urlencode(vars(choice), doseq=True)
        return render(request, "compare", comparison=comparison, choice=choice, link=link)

    @router.get("/compare/curves.png")
    def compared_curves(
        comparison: Annotated[Comparison, Depends(compare)], narrow: bool = False
    ) -> Response:
        return rendering.image(comparison.panels(), narrow)


def _runs(router: APIRouter, database: Database) -> None:
    find = functools.partial(comparing.find, database)

    @router.get("/runs/{id}")
    def run_page(id: str, request: Request) -> Response:
        run = find(id)
        users = database.runs_with_input(run.id, ROWS)
        filmed = [run, *(find(x.id) for x in users if x.kind == "evaluation")]
        videos = (
            (each.id, path)
            for each in filmed
            for path in sorted(each.artifacts, reverse=True)
            if PurePosixPath(path).suffix in _MEDIA
        )
        (own,) = rows.of_ids(database, [run.id])
        trained, no_curve = comparing.trained(database, run), None
        try:
            comparing.metrics(database, trained)
        except ConfigError as error:
            no_curve = str(error)
        return render(
            request,
            "run",
            run=run,
            own=own,
            has_seeds=len(database.members(own.group, 2)) > 1,
            inputs=[(each, database.get(each.id)) for each in run.inputs],
            users=rows.of_ids(database, [x.id for x in users]),
            plotted=comparing.METRICS in trained.artifacts,
            no_curve=no_curve,
            video=next(videos, None),
            config=database.content(run, "config.yaml", _LARGEST_SHOWN).decode(errors="replace"),
            pull=["asyncrl", "pull", run.id, "--from", addresses.public(request)],
        )

    @router.get("/runs/{id}/code")
    def code_page(id: str, request: Request) -> Response:
        run = find(id)
        names = [x for x in run.artifacts if x == PATCH or x.startswith(f"{FOLDER}/")]
        texts = {
            x: database.content(run, x, _LARGEST_SHOWN * (i < ROWS)).decode(errors="replace")
            for i, x in enumerate(names)
        }
        (own,) = rows.of_ids(database, [run.id])
        return render(request, "code", run=run, own=own, files=texts, commit_url=_commit_url)

    @router.get("/runs/{id}/curve.png")
    def curve(id: str, narrow: bool = False) -> Response:
        metrics = comparing.metrics(database, comparing.trained(database, find(id)))
        keys = {"in training": "return_mean", "periodic evaluation": "eval/return_mean"}
        found = {name: curves.points(metrics, "env_steps", key) for name, key in keys.items()}
        series = [curves.band(name, [[x]]) for name, x in found.items() if x.size]
        return rendering.image([figures.Panel("", series, "mean return", "env steps")], narrow)

    @router.get("/runs/{id}/files/{path:path}")
    def file(id: str, path: str) -> Response:
        if not (artifact := find(id).artifacts.get(path)):
            raise HTTPException(404, "That run has no such file.")
        stored, name = database.path(artifact.sha256), PurePosixPath(path)
        if name.suffix in _MEDIA:
            return FileResponse(stored, media_type=_MEDIA[name.suffix])
        return FileResponse(stored, media_type="application/octet-stream", filename=name.name)


def _commit_url(repository: str | None, commit: str | None) -> str | None:
    """The web page of a commit, at the path that GitHub, GitLab and Gitea all use."""
    url = re.sub(r"^(?:ssh://)?[\w.-]+@([\w.-]+)[:/]", r"https://\1/", repository or "")
    known = commit and url.startswith(("https://", "http://"))
    return f"{url.removesuffix('.git').rstrip('/')}/commit/{commit}" if known else None

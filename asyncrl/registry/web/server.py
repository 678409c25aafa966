"""The web registry that `asyncrl registry serve` starts: its HTTP API, token and error handling."""

import os
import re
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import anyio.from_thread
import fastapi
import msgspec
import uvicorn
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.exception_handlers import http_exception_handler, request_validation_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, RedirectResponse
from fastapi.routing import APIRoute
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.exceptions import HTTPException as StarletteHTTPException
from starlette.middleware.base import RequestResponseEndpoint
from starlette.requests import ClientDisconnect

from asyncrl.errors import ConfigError
from asyncrl.registry import store
from asyncrl.registry.web.client import PAGE, TOKEN
from asyncrl.registry.web.comparing import find
from asyncrl.registry.web.database import Database
from asyncrl.registry.web.pages import pages
from asyncrl.registry.web.rendering import SCRIPT_HASH, error_page
from asyncrl.runs import record
from asyncrl.runs.files import FORMAT
from asyncrl.runs.folder import locked
from asyncrl.runs.record import Artifact, Record

_HEADERS = {
    "asyncrl-format": str(FORMAT),
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; img-src 'self'; media-src 'self'; "
    f"style-src 'unsafe-inline'; script-src '{SCRIPT_HASH}'",
}

Limit = Annotated[int, Query(ge=1, le=PAGE)]
Offset = Annotated[int, Query(ge=0, le=10**12)]
Sha256 = Annotated[str, fastapi.Path(pattern="^[0-9a-f]{64}$")]


def serve(folder: Path, host: str, port: int) -> None:
    database = Database(folder)
    with locked(folder, busy="is already being served."):
        database.remove_partial_uploads()
        token, kept = os.environ.get(TOKEN, "").strip(), folder / "token"
        if not (token or kept.exists()):
            kept.touch(0o600)
        if not (token or kept.read_text().strip()):
            kept.write_text(secrets.token_urlsafe(32) + "\n")
        listener = listen(host, port)
        app = make_app(database, token or kept.read_text().strip())
        print(f"Serving {folder} at {address(listener)}")
        wanted = "the same value" if token else f"the text of {kept}"
        print(f"Publishers need {TOKEN} set to {wanted}.", flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        message = f"{host}:{port} is not free ({error}). Change --host or --port."
        raise ConfigError(message) from None


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def make_app(database: Database, token: str) -> FastAPI:
    app = FastAPI(
        title="asyncrl registry",
        version="1",
        openapi_url="/api/v1/openapi.json",
        docs_url=None,  # Those pages load scripts from other hosts.
        redoc_url=None,
        servers=[{"url": "../.."}],  # Relative, as every link is, so that a path prefix is kept.
        redirect_slashes=False,  # Its redirects name this server's own address.
    )
    app.include_router(_with_head(_reading(database)), prefix="/api/v1")
    app.include_router(_writing(database, token), prefix="/api/v1")
    app.include_router(_with_head(pages(database)), include_in_schema=False)

    @app.exception_handler(StarletteHTTPException)
    async def explain(request: Request, error: StarletteHTTPException) -> Response:
        if error.status_code == 404 and (last := re.search(r"/([^/]+)/\Z", request.scope["path"])):
            query = request.url.query and f"?{request.url.query}"
            return RedirectResponse(f"../{quote(last[1])}{query}")
        if _is_api(request):
            return await http_exception_handler(request, error)
        return error_page(request, error.status_code, error.detail, error.headers)

    @app.exception_handler(RequestValidationError)
    async def reject(request: Request, error: RequestValidationError) -> Response:
        if _is_api(request):
            return await request_validation_exception_handler(request, error)
        causes = (f"In this link, {x['loc'][1]} is wrong. {x['msg']}." for x in error.errors()[:3])
        return error_page(request, 400, " ".join(causes))

    @app.exception_handler(ConfigError)
    @app.exception_handler(ClientDisconnect)
    def refuse(request: Request, error: Exception) -> Response:
        if _is_api(request):
            return JSONResponse({"detail": str(error)}, 400)
        return error_page(request, 400, str(error))

    @app.exception_handler(OSError)
    def fail(request: Request, error: OSError) -> Response:
        if _is_api(request):
            return JSONResponse({"detail": f"It cannot store this: {error.strerror}."}, 507)
        return error_page(request, 500, f"The registry cannot read its files: {error.strerror}.")

    @app.middleware("http")
    async def mark(request: Request, call_next: RequestResponseEndpoint) -> Response:
        response = await call_next(request)
        response.headers.update(_HEADERS)
        return response

    return app


def _with_head(router: APIRouter) -> APIRouter:
    """Let each route answer HEAD requests too, which health checks and link checkers send."""
    for route in [x for x in router.routes if isinstance(x, APIRoute)]:
        router.add_api_route(route.path, route.endpoint, methods=["HEAD"], include_in_schema=False)
    return router


def _is_api(request: Request) -> bool:
    """Also true for a client that was given a page's address in place of the registry's."""
    return request.url.path.startswith("/api/") or "/api/v1/" in request.url.path


def _reading(database: Database) -> APIRouter:
    api = APIRouter()

    @api.get("/runs")
    def list_runs(limit: Limit = 100, offset: Offset = 0, versioned: bool = False) -> Response:
        """Newest first, without `starts` and `artifacts`. `versioned` keeps agents' versions."""
        return _json(database.heads(limit, offset, versioned))

    @api.get("/runs/{id}")
    def get_run(id: str) -> Response:
        """One record, by its id or the first six or more characters of it."""
        return _json(find(database, id))

    @api.get("/envs")
    def list_envs() -> dict[str, int]:
        """The number of rows in each env's leaderboard."""
        return database.envs()

    @api.get("/leaderboard")
    def get_leaderboard(env: str, limit: Limit = 100, offset: Offset = 0) -> Response:
        """Best first: each trained run's latest evaluation, or the run itself if it has none."""
        return _json(database.leaderboard(env, limit, offset))

    @api.get("/artifacts/{sha256}")
    def get_artifact(sha256: Sha256) -> Response:
        """The bytes that have this hash."""
        if not database.path(sha256).is_file():
            raise HTTPException(404, f"There is no artifact {sha256}.")
        return FileResponse(database.path(sha256), media_type="application/octet-stream")

    return api


def _writing(database: Database, token: str) -> APIRouter:
    bearer = Depends(HTTPBearer(auto_error=False))

    def check_token(given: Annotated[HTTPAuthorizationCredentials | None, bearer]) -> None:
        if not (given and secrets.compare_digest(given.credentials.encode(), token.encode())):
            raise HTTPException(401, f"That is not its token. Set {TOKEN} to the right one.")

    api = APIRouter(dependencies=[Depends(check_token)])

    @api.post("/missing")
    def find_missing(request: Request) -> Response:
        """Checks a list of records, and gives the artifacts that must be uploaded for them."""
        return _json(database.missing(_records(request)))

    @api.put("/artifacts/{sha256}")
    def put_artifact(sha256: Sha256, request: Request) -> Response:
        """Stores the body, if it has that hash."""
        artifact = Artifact(sha256, _length(request, store.LARGEST_ARTIFACT))
        store.save(_body(request), artifact, database.path(sha256))
        return _json(artifact)

    @api.post("/runs")
    def add_runs(request: Request) -> Response:
        """Stores a list of records, all or none, and gives the ids of the new or changed ones."""
        return _json(database.add(_records(request)))

    return api


def _records(request: Request) -> list[Record]:
    _length(request, store.LARGEST_RECORDS)
    try:
        content = msgspec.json.decode(b"".join(_body(request)), type=list)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise ConfigError(f"The body must be a JSON list of records: {error}.") from None
    return [record.parse(each, "The request") for each in content]


def _length(request: Request, limit: int) -> int:
    if "content-length" not in request.headers or "transfer-encoding" in request.headers:
        raise HTTPException(411, "The request needs a Content-Length.")
    if (length := int(request.headers["content-length"])) > limit:
        raise HTTPException(413, f"The body has {length:,} bytes. The limit is {limit:,}.")
    return length


def _body(request: Request) -> Iterator[bytes]:
    """Read a request's body in chunks, from a handler that runs on a worker thread."""
    stream = request.stream()

    async def read() -> bytes:
        return await anext(stream, b"")

    return iter(lambda: anyio.from_thread.run(read), b"")


def _json(content: object) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")

"""The HTTP client through which `publish`, `pull` and `get_agent` reach a web registry."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import httpx
import msgspec

from asyncrl.errors import ConfigError
from asyncrl.registry import store
from asyncrl.runs import record
from asyncrl.runs.provenance import public_url
from asyncrl.runs.record import Artifact, Head, Record

TOKEN = "ASYNCRL_TOKEN"
PAGE = 1000
_Reply = TypeVar("_Reply")


class WebStore:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")

    def __str__(self) -> str:
        return public_url(self._url)

    def heads(self, limit: int, versioned: bool = False) -> list[Head]:
        found: list[Head] = []
        while len(found) < limit:
            query = {"limit": min(PAGE, limit - len(found)), "offset": len(found)}
            page = self._json("GET", "runs", list[Head], params=query | {"versioned": versioned})
            found += page
            if len(page) < PAGE:
                break
        return found

    def get(self, id: str) -> Record | None:
        content = self._json("GET", f"runs/{id}", object, may_lack=True)
        found = None if content is None else record.parse(content, self)
        return found if found and found.id.startswith(id) else None

    def read(self, artifact: Artifact) -> Iterator[bytes]:
        with self._call("GET", f"artifacts/{artifact.sha256}") as response:
            yield from response.iter_bytes()

    def add(self, records: Sequence[Record], source: store.Source) -> list[str]:
        token = os.environ.get(TOKEN, "").strip()
        if not (token and token.isascii() and token.isprintable()):
            raise ConfigError(f"Publishing to {self} needs its token. Set {TOKEN} to it.")
        headers = {"Authorization": f"Bearer {token}"}
        if len(body := msgspec.json.encode(records)) > store.LARGEST_RECORDS:
            raise ConfigError(f"These records pass {store.LARGEST_RECORDS / 1e6:g} MB. Send fewer.")
        wanted = {artifact for each in records for artifact in each.artifacts.values()}
        missing = self._json("POST", "missing", set[Artifact], content=body, headers=headers)
        for artifact in wanted & missing:
            with tempfile.TemporaryFile() as file:  # Whole first, in case the source is slow.
                file.writelines(_at_most(source.read(artifact), artifact.size))
                file.seek(0)
                path = f"artifacts/{artifact.sha256}"
                self._json("PUT", path, Artifact, content=file, headers=headers)
        return self._json("POST", "runs", list[record.Id], content=body, headers=headers)

    def _json(
        self, method: str, path: str, kind: type[_Reply], may_lack: bool = False, **sent: object
    ) -> _Reply:
        """Make a request and decode its reply. With `may_lack`, a 404 is decoded as null."""
        with self._call(method, path, may_lack, **sent) as response:
            content = b"".join(_at_most(response.iter_bytes(), store.LARGEST_RECORDS))
            try:
                return msgspec.json.decode(b"null" if response.is_error else content, type=kind)
            except msgspec.DecodeError as error:
                raise ConfigError(f"{self} did not answer as a registry would: {error}.") from None

    @contextlib.contextmanager
    def _call(
        self, method: str, path: str, may_lack: bool = False, **sent: Any
    ) -> Iterator[httpx.Response]:
        try:
            with httpx.stream(method, f"{self._url}/api/v1/{path}", timeout=60, **sent) as response:
                if "asyncrl-format" not in response.headers:
                    if response.status_code == 413:
                        raise ConfigError(
                            f"A proxy in front of {self} refused an upload as too large. Raise "
                            "its limit, which in nginx is client_max_body_size."
                        )
                    moved = response.headers.get("location")
                    raise ConfigError(
                        f"{self} answered {response.status_code}, and not as a registry would."
                        + f" It has moved to {moved!r}." * bool(moved)
                    )
                if response.is_error and not (may_lack and response.status_code == 404):
                    text = next(response.iter_bytes(10_000), b"").decode(errors="replace")
                    with contextlib.suppress(msgspec.DecodeError, LookupError, TypeError):
                        text = msgspec.json.decode(text)["detail"]
                    raise ConfigError(f"{self} refused: {text}")
                yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ConnectionError(
                f"{self} cannot be reached ({error}). Nothing is half done, so try again."
            ) from None


def _at_most(chunks: Iterator[bytes], limit: int) -> Iterator[bytes]:
    left = limit
    for chunk in chunks:
        if (left := left - len(chunk)) < 0:
            raise ConfigError(f"More than the expected {limit:,} bytes came, so they are refused.")
        yield chunk

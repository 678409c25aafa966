"""Works out the registry's address for the links and commands on its pages. The reader may come
through a proxy, which may serve the site under a path prefix."""

from fastapi import Request

UNKNOWN = "REGISTRY_URL"


def root(request: Request) -> str:
    """The address of the home page, relative to the requested page. Every link starts with it."""
    return "../" * (request.scope["raw_path"].count(b"/") - 1) or "./"


def public(request: Request) -> str:
    """The site's URL as far as the request tells. Only the browser is sure to know it.

    Nothing is stored or trusted: a client that lies in these headers misleads only itself.
    """
    told = {
        name.removeprefix("x-forwarded-"): text.partition(",")[0].strip()
        for name, text in request.headers.items()
        if name.startswith("x-forwarded-")
    }
    # Unless told otherwise, nginx adds no header, speaks HTTP/1.0 and gives our address as Host.
    is_proxied = told or request.scope["http_version"] == "1.0"
    passes_host = "proto" in told and request.url.port != request.scope["server"][1]
    if is_proxied and not ("host" in told or passes_host):
        return UNKNOWN
    scheme, host = told.get("proto", request.url.scheme), told.get("host", request.url.netloc)
    return f"{scheme}://{host}{told.get('prefix', '')}".rstrip("/")

"""Turns a Jinja template or a figure into an HTTP response, for the registry's pages."""

import base64
import hashlib
import http
import io
import shlex
from collections.abc import Mapping, Sequence

import jinja2
from fastapi import HTTPException, Request, Response
from fastapi.responses import HTMLResponse

from asyncrl.registry.web import addresses, rows
from asyncrl.runs import entries, figures

ROWS = 50


def _number(value: float | None, form: str = ",.5g") -> str:
    return "-" if value is None else format(value, form)


_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
_TEMPLATES.filters |= {"number": _number, "command": shlex.join, "span": entries.span}
_TEMPLATES.globals |= {"rows": ROWS, "basis": entries.basis, "score_of": rows.score}

_SCRIPT = _TEMPLATES.get_template("address.js").render().encode()
SCRIPT_HASH = f"sha256-{base64.b64encode(hashlib.sha256(_SCRIPT).digest()).decode()}"
"""The hash of the only script that a browser may run on these pages."""


def render(request: Request, name: str, **values: object) -> Response:
    template = _TEMPLATES.get_template(f"{name}.html")
    return HTMLResponse(template.render(values, root=addresses.root(request)))


def error_page(
    request: Request, status: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    title = http.HTTPStatus(status).phrase
    text = "There is no such page." if (status, message) == (404, title) else message
    page = render(request, "error", title=title.capitalize(), message=text)
    return HTMLResponse(page.body, status, headers)


def image(panels: Sequence[figures.Panel], narrow: bool) -> Response:
    if not panels:
        raise HTTPException(404, "These runs have no curves to draw.")
    figure = figures.of_curves(panels, figures.COLUMN if narrow else figures.PAGE)
    figure.savefig(content := io.BytesIO(), format="png", dpi=300 if narrow else 200)
    return Response(content.getvalue(), media_type="image/png")

"""Makes responses of templates and of figures."""

import http
import io
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from fastapi import HTTPException, Response
from fastapi.responses import HTMLResponse

from asyncrl.registry.web import rows
from asyncrl.runs import entries, figures

ROWS = 50


def _number(value: float | None, form: str = ",.5g") -> str:
    return "-" if value is None else format(value, form)


_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
_TEMPLATES.filters |= {"number": _number, "command": shlex.join, "span": entries.span}
_TEMPLATES.globals |= {"rows": ROWS, "basis": entries.basis, "score_of": rows.score}


def render(name: str, **values: Any) -> Response:
    return HTMLResponse(_TEMPLATES.get_template(f"{name}.html").render(values))


def error_page(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    title = http.HTTPStatus(status).phrase
    text = "There is no such page." if (status, message) == (404, title) else message
    page = _TEMPLATES.get_template("error.html").render(title=title.capitalize(), message=text)
    return HTMLResponse(page, status, headers)


def image(panels: Sequence[figures.Panel], narrow: bool) -> Response:
    if not panels:
        raise HTTPException(404, "These runs have no curves to draw.")
    figure = figures.of_curves(panels, figures.COLUMN if narrow else figures.PAGE)
    figure.savefig(content := io.BytesIO(), format="png", dpi=300 if narrow else 200)
    return Response(content.getvalue(), media_type="image/png")

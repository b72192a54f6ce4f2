"""From a template to a reply."""

import json
import operator
from typing import Any

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from rayflow.model.access import Right
from rayflow.operations import serializers
from rayflow.operations.runs import approvals
from rayflow.server.services import Services
from rayflow.server.ui import current_request, formats, links, states

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "frame-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}

_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
    finalize=lambda value: "" if value is None else value,
)
_templates.filters |= formats.FILTERS | {
    "json": json.dumps,
    "label": states.label,
    "tags_of": serializers.tags_of,
    "user_of": serializers.user_of,
}
_templates.tests["has"] = operator.contains
_templates.globals |= {"links": links, "states": states, "current_request": current_request, "Right": Right}
for _name in ("ui", "form", "chart"):
    _templates.globals[_name] = _templates.get_template(f"{_name}.html").module


def fragment(http: Request, template: str, status_code: int = 200, /, **context: Any) -> HTMLResponse:
    current_request.current.set(http)
    return HTMLResponse(_templates.get_template(template).render(context, user=http.auth), status_code, HEADERS)


def page(services: Services, http: Request, template: str, /, **context: Any) -> HTMLResponse:
    with services.database.read() as conn:
        waiting = approvals.count_open(conn, http.auth.reach)
    return fragment(http, template, questions=waiting, **context)

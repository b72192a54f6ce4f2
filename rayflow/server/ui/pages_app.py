"""Adding the pages to the application. Commands use that without them, and so start sooner."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

from rayflow.model.errors import RayflowError
from rayflow.server.auth.permissions import authorize
from rayflow.server.middleware import STATIC, wants_page
from rayflow.server.ui.pages import (
    admin,
    approvals,
    artifacts,
    assets,
    cluster,
    dag,
    dags,
    dialogs,
    differences,
    login,
    run,
    task,
)
from rayflow.server.ui.rendering import fragment

ROUTERS = [
    subject.router
    for subject in (dags, dag, differences, run, task, artifacts, dialogs, cluster, assets, approvals, admin, login)
]


class _Files(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        # So that a browser never pairs new pages with the scripts of an older release.
        response.headers["Cache-Control"] = "no-cache"
        return response


def add_pages(app: FastAPI) -> FastAPI:
    for router in ROUTERS:
        app.include_router(router, dependencies=[Depends(authorize)], include_in_schema=False)
    app.mount(STATIC.rstrip("/"), _Files(directory=Path(__file__).parent / "static"))
    for kind in (RayflowError, RequestValidationError, 404):
        app.exception_handlers[kind] = partial(_as_page, app.exception_handlers[kind])
    return app


async def _as_page(as_json: Callable[..., Any], http: Request, error: Any) -> Response:
    reply: Response = await as_json(http, error)
    if not wants_page(http) or "location" in reply.headers:
        return reply
    detail = json.loads(bytes(reply.body))["detail"]
    message = detail if isinstance(detail, str) else "; ".join(f"{one['loc'][-1]}: {one['msg']}" for one in detail)
    return fragment(http, "error.html", reply.status_code, message=message, status=reply.status_code, questions=0)

"""The application: its routes, its middleware, and how errors become replies."""

from collections.abc import Iterable
from importlib import import_module

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse, Response

from rayflow.model import errors
from rayflow.model.errors import RayflowError
from rayflow.operations.planning import NoProcessorError
from rayflow.server.auth.permissions import authorize
from rayflow.server.middleware import RequestMiddleware
from rayflow.server.proxy import without_last_slash
from rayflow.server.services import Services
from rayflow.version import __version__

STATUSES = errors.STATUSES | {NoProcessorError: 503, errors.UnavailableError: 503}


def create_app(services: Services, route_modules: Iterable[str], *first: APIRouter) -> FastAPI:
    """Build the application. Routes are tried in order: those of `first`, then the `route_modules` under /api/v2."""
    # FastAPI's own documentation pages load their scripts from a CDN.
    app = FastAPI(title="Rayflow", version=__version__, docs_url=None, redoc_url=None)
    # The router's own redirect would lose a proxy's scheme and prefix.
    app.router.redirect_slashes = False
    app.state.services = services
    app.add_middleware(RequestMiddleware, services=services)
    app.exception_handler(RayflowError)(_refusal)
    app.exception_handler(RequestValidationError)(_malformed)
    app.exception_handler(404)(_no_route)
    for router in first:
        app.include_router(router)
    for module in route_modules:
        router = import_module(f"rayflow.server.api.{module}").router
        app.include_router(router, prefix="/api/v2", dependencies=[Depends(authorize)])
    return app


def status_of(error: RayflowError) -> int:
    return next((status for kind, status in STATUSES.items() if isinstance(error, kind)), 400)


async def _refusal(_: Request, error: RayflowError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, status_of(error))


async def _no_route(request: Request, _: Exception) -> Response:
    if location := without_last_slash(request.scope):
        return RedirectResponse(location)
    return JSONResponse({"detail": f"Rayflow has no route for {request.method} {request.scope['path']}"}, 404)


async def _malformed(_: Request, error: RequestValidationError) -> JSONResponse:
    # FastAPI would also echo the input, which may hold a password.
    return JSONResponse(
        {"detail": [{key: item[key] for key in ("loc", "msg", "type")} for item in error.errors()]}, 422
    )

"""The page that asks for a password."""

from fastapi import APIRouter, Request, Response

from rayflow.server.middleware import LOGIN_PAGE
from rayflow.server.ui.rendering import fragment

router = APIRouter()


@router.get(LOGIN_PAGE)
def login_page(http: Request) -> Response:
    return fragment(http, "login.html")

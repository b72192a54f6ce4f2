"""What keeps a new route or page working under a proxy's prefix."""

import re
from importlib import import_module
from pathlib import Path

import pytest

from rayflow.model.errors import InvalidError
from rayflow.server import proxy, ui
from rayflow.server.ui.pages_app import ROUTERS


def test_every_route_is_among_the_paths_that_a_prefix_must_avoid():
    others = (
        import_module(f"rayflow.server.{name}") for name in ("auth.login", "api.prometheus", "execution_api.routes")
    )
    for router in (*ROUTERS, *(module.router for module in others)):
        for path in {route.path for route in router.routes} - {"/"}:
            with pytest.raises(InvalidError, match="of its own"):
                proxy.check_prefix(path)


@pytest.mark.parametrize("prefix", ["", "/rayflow", "/api/rayflow", "/dags-of-ours", "/team/dags"])
def test_a_prefix_that_only_resembles_a_route_is_allowed(prefix):
    proxy.check_prefix(prefix)


def test_no_template_writes_a_path_from_the_root():
    bare = re.compile(r"""(?:href|src|action|data-[\w-]+)="/|["'](?:GET|POST|PUT|PATCH|DELETE) /|/api/v2|/static/""")
    templates = list(Path(ui.__file__).with_name("templates").rglob("*.html"))
    assert templates and [(file.name, found) for file in templates for found in bare.findall(file.read_text())] == []

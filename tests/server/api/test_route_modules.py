from importlib import import_module
from pkgutil import walk_packages

import pytest

from rayflow.server import api


def test_every_module_of_routes_is_served():
    modules = (import_module(module.name) for module in walk_packages(api.__path__, "rayflow.server.api."))
    with_routes = {
        module.__name__.removeprefix("rayflow.server.api.") for module in modules if hasattr(module, "router")
    }
    assert with_routes == {*api.ROUTE_MODULES, "prometheus"}


@pytest.mark.parametrize("name", api.ROUTE_MODULES)
def test_a_command_loads_the_module_that_has_the_route_it_asks_for(name):
    for route in import_module(f"rayflow.server.api.{name}").router.routes:
        for method in route.methods:
            assert name in api.route_modules_for(method, f"/api/v2{route.path}"), route.path

"""`@asset`: an asset, the DAG that updates it and that DAG's one task, from one function."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from rayflow.model.assets import AssetRef
from rayflow.operators.python import PythonOperator
from rayflow.sdk.code_analysis import keyword_parameters
from rayflow.sdk.context.task_context import Context
from rayflow.sdk.definitions.assets import Asset, AssetAll, BaseAsset, from_spec
from rayflow.sdk.definitions.dag import DAG

Function = Callable[..., Any]
ASSET_ARGUMENTS = ("uri", "group", "extra", "watchers")
# Any other parameter without a default is an inlet, known by its name.
OWN_PARAMETERS = ("self", "context", "outlet_events")


class AssetOperator(PythonOperator):
    custom_operator_name = "@asset"

    def determine_kwargs(self, context: Context) -> dict[str, Any]:
        def inlet(name: str) -> Asset:
            found = context.dag_run.runtime.find_asset(AssetRef("name", name))
            return from_spec(found) if found else Asset(name)

        own = {"self": self.outlets[0], "context": context, "outlet_events": context["outlet_events"]}
        wanted = inspect.signature(self.python_callable).parameters
        inlets = {name: inlet(name) for name in _inlet_names(self.python_callable)}
        return inlets | {name: value for name, value in own.items() if name in wanted}


def _inlet_names(function: Function) -> list[str]:
    named = (one for one in keyword_parameters(function) if one.default is one.empty)
    return [parameter.name for parameter in named if parameter.name not in OWN_PARAMETERS]


def _define(function: Function, dag_id: str, outlets: list[BaseAsset], options: dict[str, Any]) -> None:
    # Above `@task(...)`, it takes that task's options.
    task_options, function = getattr(function, "kwargs", {}), getattr(function, "function", function)
    inlets = [Asset.ref(name=name) for name in _inlet_names(function)]
    own: dict[str, Any] = {"task_id": function.__name__, "doc_md": function.__doc__, "inlets": inlets}
    options.setdefault("catchup", False)
    with DAG(options.pop("dag_id", None) or dag_id, **options):
        AssetOperator(python_callable=function, outlets=outlets, **own | task_options)


class AssetDecorator:
    """Makes a function into an asset and the DAG that updates it.

    It takes an asset's arguments and a DAG's. Both are named after the function, unless they are given names.
    """

    def __call__(self, *, schedule: Any, name: str | None = None, **options: Any) -> Callable[[Function], Asset]:
        of_asset = {key: options.pop(key) for key in ASSET_ARGUMENTS if key in options}

        def decorate(function: Function) -> Asset:
            made = Asset(name or function.__name__, **of_asset)
            _define(function, made.name, [made], options | {"schedule": schedule})
            return made

        return decorate

    def multi(self, *, schedule: Any, outlets: Iterable[BaseAsset], **options: Any) -> Callable[[Function], AssetAll]:
        """Decorate a function that updates several assets."""

        def decorate(function: Function) -> AssetAll:
            made = AssetAll(*outlets)
            _define(function, function.__name__, made.objects, options | {"schedule": schedule})
            return made

        return decorate


asset = AssetDecorator()

"""Stand-ins for what Airflow has and Rayflow lacks. Importing one is harmless, and using it says what to do instead."""

from abc import ABCMeta
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NoReturn

from rayflow.compat.missing import advice_on
from rayflow.model.dag_spec import DEFAULT_POOL
from rayflow.sdk.exceptions import AirflowException, UnsupportedFeature

# They are applied as a file loads, so the error waits until the function is called.
DECORATORS = frozenset(
    {"action_cli", "action_logging", "has_access", "has_access_view", "internal_api_call", "retry_db_transaction"}
)
# Those of models, which need no database.
CONSTANTS = {("Pool", "DEFAULT_POOL_NAME"): DEFAULT_POOL}


class UnavailableAttribute(UnsupportedFeature, AttributeError):
    """It is an `AttributeError` too, for code that only looks whether something is there."""


def why_unavailable(path: str) -> str:
    return f"Cannot use {path}: {advice_on(path) or 'Rayflow has nothing in its place'}"


class Unavailable(ABCMeta):
    """The type of a stand-in, which is a class so that it can be a base, an annotation or a default."""

    _stands_for: str

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls._stands_for.rpartition(".")[2] not in DECORATORS:
            cls._refuse()
        return _failing_on_call(cls, *args)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if (cls.__name__, name) in CONSTANTS:
            return CONSTANTS[cls.__name__, name]
        raise UnavailableAttribute(why_unavailable(cls._stands_for))

    def __getitem__(cls, parameters: object) -> "Unavailable":
        """Let a generic one be an annotation. What it gives cannot be used either."""
        return cls

    def __repr__(cls) -> str:
        return f"<{cls._stands_for}, which Rayflow lacks>"

    def _refuse(cls, *args: object) -> NoReturn:
        raise UnsupportedFeature(why_unavailable(cls._stands_for))

    # It may stand for a constant, and must not pass for a value.
    __bool__ = __str__ = __format__ = __int__ = __float__ = __iter__ = __contains__ = _refuse


def _failing_on_call(decorator: Unavailable, function: Any = None, *options: Any) -> Callable[..., Any]:
    if not callable(function):
        return decorator

    @wraps(function)
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        decorator._refuse()

    return refuse


@cache
def _exception(name: str) -> type[Exception]:
    base = DeprecationWarning if name.endswith("Warning") else AirflowException
    return type(name, (base,), {"__module__": "airflow.exceptions"})


def stand_in(module: str, name: str) -> type:
    """Make what a module gives for a name. An exception is a real one, which only DAG code itself ever raises."""
    is_of_exceptions = module.endswith(".exceptions") and name[0].isupper() and not name.isupper()
    if is_of_exceptions or name.endswith(("Exception", "DeprecationWarning")):
        return _exception(name)
    return Unavailable(name, (), {"__module__": module, "_stands_for": f"{module}.{name}"})

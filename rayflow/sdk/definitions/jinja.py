"""Jinja environments. Imported only once a task has a template, since Jinja is slow to import."""

import shlex
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import jinja2
from jinja2.nativetypes import NativeEnvironment
from jinja2.sandbox import SandboxedEnvironment

if TYPE_CHECKING:
    from rayflow.sdk.definitions.dag import DAG

Mode = Literal["text", "native", "shell"]


class TextEnvironment(SandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Let a template read attributes that start with one underscore, as Airflow does."""
        return not jinja2.sandbox.is_internal_attribute(obj, attr)


class ObjectEnvironment(TextEnvironment, NativeEnvironment):
    pass


class Interpolated(str):
    """What a `{{ }}` gave, as opposed to the text around it."""

    def __str__(self) -> Self:
        return self


def _date_filter(format_date: Callable[[Any], str]) -> Callable[[Any], str | None]:
    return lambda value: None if value is None else format_date(value)


DATE_FORMATS: dict[str, Callable[[Any], str]] = {
    "ds": lambda value: value.strftime("%Y-%m-%d"),
    "ds_nodash": lambda value: value.strftime("%Y%m%d"),
    "ts": lambda value: value.isoformat(),
    "ts_nodash": lambda value: value.strftime("%Y%m%dT%H%M%S"),
    "ts_nodash_with_tz": lambda value: value.isoformat().replace("-", "").replace(":", ""),
}


def _search_path(dag: "DAG | None") -> tuple[str, ...]:
    if dag is None:
        return ()
    # Airflow takes a relative path from its home, where the DAG folder is. Here that is the bundle's root.
    bases = (*dag.import_paths[-1:], dag.folder, ".")
    return (dag.folder, *(str(Path(base, path)) for path in dag.template_searchpath for base in bases))


def _build(mode: Mode, search_path: tuple[str, ...], **options: Any) -> jinja2.Environment:
    defaults = {
        "loader": jinja2.FileSystemLoader(search_path, encoding="utf-8-sig"),
        "undefined": jinja2.StrictUndefined,
        "extensions": ["jinja2.ext.do"],
    }
    environment = (ObjectEnvironment if mode == "native" else TextEnvironment)(**defaults | options)
    environment.filters |= {name: _date_filter(format_date) for name, format_date in DATE_FORMATS.items()}
    environment.filters["quote"] = lambda value: shlex.quote(str(value))
    if mode == "shell":
        finalize = environment.finalize or str
        environment.finalize = jinja2.pass_context(lambda _, value: Interpolated(finalize(value)))
    return environment


# Compiled templates belong to an environment. Sharing one keeps them from one run's copy of a DAG to the next.
_shared = lru_cache(maxsize=64)(_build)


def new_environment(dag: "DAG", mode: Mode) -> jinja2.Environment:
    options = {"undefined": dag.template_undefined} if dag.template_undefined else {}
    environment = _build(mode, _search_path(dag), **options | dict(dag.jinja_environment_kwargs or {}))
    environment.globals.update(dag.user_defined_macros or {})
    environment.filters.update(dag.user_defined_filters or {})
    return environment


def environment_for(dag: "DAG | None", mode: Mode) -> jinja2.Environment:
    if dag is None:
        return _shared(mode, ())
    if mode not in dag.environments:
        custom = (dag.user_defined_macros, dag.user_defined_filters, dag.jinja_environment_kwargs)
        is_custom = any(custom) or dag.template_undefined
        dag.environments[mode] = new_environment(dag, mode) if is_custom else _shared(mode, _search_path(dag))
    return dag.environments[mode]


def read_template(environment: jinja2.Environment, name: str) -> str:
    loader = environment.loader or jinja2.BaseLoader()
    try:
        return loader.get_source(environment, name)[0]
    except jinja2.TemplateNotFound:
        raise jinja2.TemplateNotFound(
            name,
            f"{name!r} ends like the name of a template file, and there is none beside the DAG file or on its "
            "template_searchpath. If it is not meant as one, put a space after it or wrap it in literal()",
        ) from None
    except UnicodeDecodeError as error:
        raise jinja2.TemplateError(f"The template file {name!r} must be saved as UTF-8: {error}") from None


def _compile(environment: jinja2.Environment, source: str) -> jinja2.Template:
    # Kept on the environment, so that one with a run's own macros is freed with that run.
    if not hasattr(environment, "compiled"):
        environment.extend(compiled=lru_cache(maxsize=1024)(environment.from_string))
    return environment.compiled(source)  # type: ignore[attr-defined, no-any-return]


def generate(environment: jinja2.Environment, source: str, context: Mapping[str, Any]) -> Iterator[Any]:
    """Yield the pieces of a rendered template. `Template.generate` would copy the context, and so compute it all."""
    template = _compile(environment, source)
    names: Any = ChainMap(context, template.globals)  # type: ignore[arg-type]
    return template.root_render_func(template.new_context(names, shared=True))


def render(environment: jinja2.Environment, source: str, context: Mapping[str, Any]) -> Any:
    rendered: Any = environment.concat(generate(environment, source, context))
    # Native rendering hands back an unknown name as an object, which would raise only once it is used.
    return str(rendered) if isinstance(rendered, jinja2.Undefined) else rendered

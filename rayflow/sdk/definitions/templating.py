"""Rendering a task's fields: templates, template files and the outputs of other tasks."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from rayflow.sdk.definitions.edges import Linkable
from rayflow.sdk.definitions.xcom_arg import SCALARS, Verbatim, nested_fields
from rayflow.sdk.placeholders import Resolvable

if TYPE_CHECKING:
    from jinja2 import Environment

    from rayflow.sdk.definitions.abstract_operator import Task


def has_markers(text: str) -> bool:
    return "{" in text and ("{{" in text or "{%" in text or "{#" in text)


def as_template(text: str) -> str:
    """Return a template that renders to exactly this text."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple | set):
        for item in value.items() if isinstance(value, dict) else value:
            yield from strings_in(item)


class Renderer:
    def __init__(
        self,
        task: "Task",
        context: Mapping[str, Any],
        environment: "Environment | None" = None,
        template_ext: Sequence[str] | None = None,
        seen: set[int] | None = None,
        render_nested: Callable[..., None] | None = None,
    ) -> None:
        endings = task.template_ext if template_ext is None else template_ext
        self._endings = (endings,) if isinstance(endings, str) else tuple(endings or ())
        self._dag = dag = task.get_dag()
        self._context = context
        self._environment = environment
        # What is data, by identity: strings that were rendered already, and values that came from tasks.
        self._verbatim: dict[int, Any] = getattr(context, "verbatim", {})
        self._seen = set() if seen is None else seen
        self._render_nested = render_nested
        native = task.render_template_as_native_obj
        self._native = bool(dag and dag.render_template_as_native_obj) if native is None else native

    def render_fields(self, holder: Any, names: Any = None) -> None:
        for name in holder.template_fields if names is None else names:
            if not hasattr(holder, name):
                raise AttributeError(f"{type(holder).__name__} has no attribute {name!r}, which is a template field")
            value = getattr(holder, name)
            if value is not None and (rendered := self.render(value)) is not value:
                setattr(holder, name, rendered)

    def render(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._render_text(value)
        if type(value) in SCALARS or id(value) in self._verbatim:
            return value
        if isinstance(value, Resolvable):
            return self._keep(value.resolve(self._context))
        if isinstance(value, dict | list | tuple | set):
            return _rebuilt(value, self.render)
        if id(value) not in self._seen and not isinstance(value, Linkable | type):
            if self._render_nested:
                self._render_nested(value, self._context, self._environment, self._seen)
            else:
                self._seen.add(id(value))
                self.render_fields(value, nested_fields(value))
        return value

    def resolve(self, value: Any) -> Any:
        """Fill in the outputs of tasks and leave the templates, for arguments that pass through a constructor."""
        if isinstance(value, Resolvable):
            resolved = value.resolve(self._context)
            self._verbatim.update({id(text): text for text in strings_in(resolved)})
            return resolved
        return _rebuilt(value, self.resolve) if isinstance(value, dict | list | tuple | set) else value

    def unwrap(self, value: Any) -> Any:
        """Return a verbatim value itself, so that other templates can read it. It is still not rendered."""
        if not isinstance(value, Verbatim):
            return value
        self._verbatim[id(value.value)] = value.value
        return value.value

    def shield(self, template: str) -> str:
        """Keep the data that a template was built around from being rendered with it."""
        if id(template) not in self._verbatim:
            for text in set(filter(has_markers, strings_in(list(self._verbatim.values())))):
                template = template.replace(text, as_template(text))
        return template

    def source_of(self, text: str) -> str:
        """Return the content of the file that a field names, or else the field itself."""
        if not self._names_file(text):
            return text
        from rayflow.sdk.definitions import jinja

        return jinja.read_template(self._environment or jinja.environment_for(self._dag, "text"), text)

    def render_command(self, command: Any) -> list[tuple[str, bool]]:
        """Return the pieces of a shell command, each with whether the author wrote it."""
        if not isinstance(command, str) or id(command) in self._verbatim:
            return [(str(self.render(command)), False)]
        if not (self._names_file(command) or self._is_template(command)):
            return [(command, True)]
        from rayflow.sdk.definitions import jinja

        source = self.source_of(command)
        pieces = jinja.generate(jinja.environment_for(self._dag, "shell"), source, self._context)
        return [(piece, type(piece) is str and piece in source) for piece in pieces]

    def _keep(self, value: Any) -> Any:
        if isinstance(value, str):
            self._verbatim[id(value)] = value
        return value

    def _names_file(self, text: str) -> bool:
        return text.endswith(self._endings)

    def _is_template(self, text: str) -> bool:
        if has_markers(text) or self._environment:
            return True
        # Jinja drops a final newline even from plain text, and Airflow files may count on that.
        dag = self._dag
        return bool(dag and (dag.jinja_environment_kwargs or (dag.airflow_version and text.endswith("\n"))))

    def _render_text(self, text: str) -> Any:
        if not (self._native or self._is_template(text) or self._names_file(text)):
            return text
        if not text or id(text) in self._verbatim:
            return text
        from rayflow.sdk.definitions import jinja

        environment = self._environment or jinja.environment_for(self._dag, "native" if self._native else "text")
        return self._keep(jinja.render(environment, self.source_of(text), self._context))


class Templater:
    """How operators and notifiers render their fields. Providers override the underscored methods too."""

    template_fields: Sequence[str] = ()
    template_ext: Sequence[str] = ()

    def render_template(
        self, content: Any, context: Mapping[str, Any], jinja_env: "Environment | None" = None, seen_oids: Any = None
    ) -> Any:
        return self._renderer(context, jinja_env, seen_oids).render(content)

    def render_template_fields(self, context: Mapping[str, Any], jinja_env: "Environment | None" = None) -> None:
        self._do_render_template_fields(self, self.template_fields, context, jinja_env, set())

    def _do_render_template_fields(
        self, parent: Any, template_fields: Iterable[str], context: Any, jinja_env: Any, seen_oids: set[int]
    ) -> None:
        self._renderer(context, jinja_env, seen_oids).render_fields(parent, template_fields)

    def _render_nested_template_fields(self, value: Any, context: Any, jinja_env: Any, seen_oids: set[int]) -> None:
        seen_oids.add(id(value))
        self._do_render_template_fields(value, nested_fields(value), context, jinja_env, seen_oids)

    def _renderer(self, context: Mapping[str, Any], environment: Any, seen: set[int] | None) -> Renderer:
        task, endings = self._rendering_task(context), self.template_ext or ()
        return Renderer(task, context, environment, endings, seen, self._render_nested_template_fields)

    def _rendering_task(self, context: Mapping[str, Any]) -> "Task":
        return cast("Task", context["task"])


def _rebuilt(container: Any, convert: Any) -> Any:
    kind = type(container)
    if kind is list:
        return [convert(item) for item in container]
    if kind is dict:
        return {key: convert(item) for key, item in container.items()}
    if isinstance(container, dict):
        container.update({key: convert(item) for key, item in container.items()})
        return container
    items = [convert(item) for item in container]
    if all(new is old for new, old in zip(items, container, strict=True)):
        return container
    return kind(*items) if hasattr(container, "_fields") else kind(items)

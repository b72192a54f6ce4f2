"""What a mapped task or group expands over: how many instances it has, and the arguments of each."""

import hashlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from inspect import Parameter
from typing import Any

from rayflow.model.dag_spec import CombinedLength, FixedLength, Length
from rayflow.sdk.definitions.task_copies import own_copy
from rayflow.sdk.definitions.templating import Renderer
from rayflow.sdk.definitions.xcom_arg import Items, LazyItems, TaskOutput, Verbatim, XComArg, outputs_in
from rayflow.sdk.placeholders import Resolvable, TemplateContext
from rayflow.sdk.values.item_identity import identity_of_written

Source = XComArg | list[Any]


def _source(name: str, value: Any) -> Source:
    if isinstance(value, XComArg):
        for output in value.outputs():
            output.operator._expanded_keys |= {output.key}
        return value
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(value)
    if isinstance(value, GroupArgument):
        raise NotImplementedError(f"Cannot expand over {name}: nothing inside a mapped group can be mapped")
    raise ValueError(f"Cannot expand over {name}={value!r}: give a list, a dict or the output of a task")


def _length(source: Source) -> Length:
    return source.length() if isinstance(source, XComArg) else FixedLength(len(source))


def _items(source: Source, context: TemplateContext) -> Items:
    if isinstance(source, XComArg):
        return source.items_in(context)
    return LazyItems(len(source), source.__getitem__, partial(_written_identity, source, context))


def _written_identity(items: list[Any], context: TemplateContext, index: int) -> str:
    return repr([identity_of_written(items, index), *(one.identity(context) for one in outputs_in(items[index]))])


def _refuse_repeats(names: Collection[str], fixed: Collection[str]) -> None:
    for name in names:
        if name in fixed:
            raise TypeError(f"The argument {name!r} is given to partial() and is expanded over too")


class Expansion:
    sources: list[Source]
    # The arguments that are known to vary before the run.
    names: Collection[str] = ()

    def length(self) -> Length:
        parts = tuple(map(_length, self.sources))
        return parts[0] if len(parts) == 1 else CombinedLength("product", parts)

    def count(self, context: TemplateContext) -> int:
        return math.prod(len(_items(source, context)) for source in self.sources)

    def outputs(self) -> Iterator[TaskOutput]:
        return outputs_in(self.sources)

    def known_names(self) -> Collection[str]:
        """Return the arguments that the file shows some instance to get."""
        return self.names

    def item_key(self, context: TemplateContext) -> str:
        """Return a key for this attempt's item, which is the same at whichever index."""
        text = repr([items.identity(index) for items, index in self._picks(context)])
        # A path beside `__file__` starts differently in each worker.
        for spelling in context["dag_run"].runtime.working_folder().spellings:
            text = text.replace(spelling, "")
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def _picks(self, context: TemplateContext) -> list[tuple[Items, int]]:
        """Return each source's items, with the index of this attempt's among them. The last source varies fastest."""
        rest, picks = context["ti"].map_index, []
        for source in reversed(self.sources):
            items = _items(source, context)
            rest, index = divmod(rest, len(items))
            picks.append((items, index))
        return picks[::-1]

    def item(self, context: TemplateContext) -> dict[str, Any]:
        """Return this attempt's arguments. What the author wrote is still to be rendered, and what tasks gave is
        verbatim.
        """
        raise NotImplementedError


class Product(Expansion):
    def __init__(self, mapped: Mapping[str, Any], fixed: Collection[str]) -> None:
        if not mapped:
            raise TypeError("expand() needs at least one argument to expand over")
        _refuse_repeats(mapped, fixed)
        self.names = list(mapped)
        self.sources = [_source(name, value) for name, value in mapped.items()]

    def item(self, context: TemplateContext) -> dict[str, Any]:
        return {
            name: Verbatim(items[index]) if isinstance(source, XComArg) else own_copy(items[index])
            for name, source, (items, index) in zip(self.names, self.sources, self._picks(context), strict=True)
        }


class KeywordSets(Expansion):
    def __init__(self, sets: Any, fixed: Collection[str]) -> None:
        if isinstance(sets, Mapping):
            raise TypeError("expand_kwargs() takes a list of dicts, not one dict")
        self.sources = [_source("expand_kwargs", sets)]
        self._fixed = fixed
        if isinstance(sets, XComArg):
            return
        for one in sets:
            if not isinstance(one, XComArg):
                self._check(one)

    def item(self, context: TemplateContext) -> dict[str, Any]:
        source = self.sources[0]
        one = _items(source, context)[context["ti"].map_index]
        if isinstance(one, XComArg):
            one = one.resolve(context)
        elif not isinstance(source, XComArg):
            return {name: own_copy(value) for name, value in one.items()}
        self._check(one)
        return {name: Verbatim(value) for name, value in one.items()}

    def known_names(self) -> Collection[str]:
        sets = () if isinstance(self.sources[0], XComArg) else self.sources[0]
        return {name for one in sets if isinstance(one, Mapping) for name in one}

    def _check(self, one: Any) -> None:
        if not (isinstance(one, Mapping) and all(isinstance(name, str) for name in one)):
            raise TypeError(f"Each item of expand_kwargs() must be a dict of arguments, not {one!r}")
        _refuse_repeats(one, self._fixed)


class GroupArgument(Resolvable):
    """An argument of a mapped group, which has another value at each index."""

    def __init__(self, expansion: Expansion, name: str, default: Any) -> None:
        self.expansion = expansion
        self.name = name
        self.default = default

    def outputs(self) -> Iterator[TaskOutput]:
        return self.expansion.outputs()

    def resolve(self, context: TemplateContext) -> Any:
        arguments = self.expansion.item(context)
        if self.name not in arguments and self.default is Parameter.empty:
            raise TypeError(f"Item {context['ti'].map_index} of the group's expand_kwargs() lacks {self.name!r}")
        return Renderer(context["ti"].task, context).render(arguments.get(self.name, self.default))

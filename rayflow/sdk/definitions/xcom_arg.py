"""References to values that exist only once a run has produced them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol, Self, TypeVar, cast

from cachetools import FIFOCache

from rayflow.model.dag_spec import RETURN_KEY, UNMAPPED, CombinedLength, Length, ValueLength, ValueRef
from rayflow.model.protocol.task_queries import RunFilter
from rayflow.model.states import TaskState
from rayflow.sdk.definitions import definition_context
from rayflow.sdk.definitions.edges import Linkable, Linkables
from rayflow.sdk.definitions.setup_teardown import SetupBlock
from rayflow.sdk.exceptions import XComNotFound
from rayflow.sdk.placeholders import Resolvable, TemplateContext
from rayflow.sdk.values.encoding import EncodedItems, decode, inlined, is_plain_collection
from rayflow.sdk.values.item_identity import identity_of_text
from rayflow.sdk.values.received import ReceivedValues
from rayflow.storage.sealed_values import SealingStorage

if TYPE_CHECKING:
    from rayflow.sdk.definitions.abstract_operator import Task

SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
KEPT_SPLITS = 16
_NO_FILL: Any = object()

Whole = TypeVar("Whole")
Parts = TypeVar("Parts")


class Items(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...

    def identity(self, index: int, /) -> str:
        """Tells the item from all the others, equal ones included, and stays the same if others come and go."""


class LazyItems:
    """A sequence that works out only the items that are read."""

    def __init__(self, length: int, item: Callable[[int], Any], identity: Callable[[int], str]) -> None:
        self._length = length
        self._item = item
        self.identity = identity

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._item(index)


class Verbatim(Resolvable):
    def __init__(self, value: Any) -> None:
        self.value = value

    def resolve(self, context: TemplateContext) -> Any:
        return self.value

    def __deepcopy__(self, memo: Any) -> Self:
        return type(self)(deepcopy(self.value, memo))


def literal(value: Any) -> Verbatim:
    """Keep a value from being rendered, or read as the name of a template file."""
    return Verbatim(value)


class XComArg(Resolvable, Linkable):
    """A task's value, or something derived from the values of tasks. `XComArg(task)` is `task.output`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return super().__new__(TaskOutput if cls is XComArg else cls)  # type: ignore[return-value]

    @property
    def roots(self) -> Sequence["Task"]:
        return [output.operator for output in self.outputs()]

    @property
    def leaves(self) -> Sequence["Task"]:
        return self.roots

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "A task's output has no items while the DAG file is being read. Use .expand() to run a task for each "
            "item, or return a dict and take its parts with output['key']"
        )

    def map(self, f: Callable[[Any], Any]) -> "XComArg":
        if not callable(f) or hasattr(f, "expand"):
            raise ValueError(f"map() takes a plain function, not {f!r}. To map a task, use its expand()")
        return Mapped(self, f)

    def zip(self, *others: "XComArg", fillvalue: Any = _NO_FILL) -> "XComArg":
        return Zipped((self, *others), fillvalue)

    def concat(self, *others: "XComArg") -> "XComArg":
        return Concatenated((self, *others))

    def length(self) -> Length:
        """Return how the scheduler finds the number of items."""
        raise NotImplementedError

    def items_in(self, context: TemplateContext) -> Items:
        raise NotImplementedError

    def resolve(self, context: TemplateContext) -> Any:
        items = self.items_in(context)
        return [items[index] for index in range(len(items))]


class TaskOutput(XComArg):
    def __init__(self, operator: "Task", key: str = RETURN_KEY) -> None:
        self.operator = operator
        self.key = key

    def __getitem__(self, key: str) -> "TaskOutput":
        if not isinstance(key, str):
            raise ValueError(f"A task's output is indexed by the name of one of its values, not by {key!r}")
        return TaskOutput(self.operator, key)

    def __str__(self) -> str:
        """Return the template that pulls the value, for use in an f-string."""
        task = self.operator
        return f"{{{{ task_instance.xcom_pull(task_ids='{task.task_id}', dag_id='{task.dag_id}', key='{self.key}') }}}}"

    def __repr__(self) -> str:
        return f"XComArg({self.operator!r}{'' if self.key == RETURN_KEY else f', {self.key!r}'})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TaskOutput) and (self.operator, self.key) == (other.operator, other.key)

    def __hash__(self) -> int:
        return hash((self.operator, self.key))

    is_setup = property(lambda self: self.operator.is_setup)
    is_teardown = property(lambda self: self.operator.is_teardown)

    def as_setup(self) -> Self:
        self.operator.as_setup()
        return self

    def as_teardown(self, *, setups: Linkables = (), on_failure_fail_dagrun: bool | None = None) -> Self:
        self.operator.as_teardown(setups=setups, on_failure_fail_dagrun=on_failure_fail_dagrun)
        return self

    def __enter__(self) -> SetupBlock:
        return self.operator.__enter__()

    def __exit__(self, *error: object) -> None:
        definition_context.setups[-1].__exit__()

    @property
    def ref(self) -> ValueRef:
        return ValueRef(self.operator.task_id, self.key)

    def outputs(self) -> Iterator["TaskOutput"]:
        yield self

    def length(self) -> Length:
        return ValueLength(self.ref)

    def resolve(self, context: TemplateContext) -> Any:
        ti, source = context["ti"], self.operator
        if (index := self._index_for(context)) is None:
            return [decode(text) for text in ti.fetch(source.task_id, self.key, None).values()]
        if (text := ti.fetch(source.task_id, self.key, index).get(index)) is not None:
            return decode(text)
        if self.key == RETURN_KEY or source.multiple_outputs:
            return None
        raise XComNotFound(
            f"Task {source.task_id!r} pushed no value named {self.key!r}. "
            "To split a returned dict into named values, give that task multiple_outputs=True"
        )

    def items_in(self, context: TemplateContext) -> Items:
        ti, task_id, index = context["ti"], self.operator.task_id, self._index_for(context)
        texts = ti.fetch(task_id, self.key, index)
        if (pulled := texts if index is None else texts.get(index)) is not None:
            return _items_of(pulled) if isinstance(pulled, str) else _decoding(pulled)
        seen = ti.dag_run.runtime.find_instances(RunFilter(ti.dag_id, run_ids=[ti.run_id]), [task_id], None)
        if any(one.map_index in (index, UNMAPPED) and one.state is TaskState.SKIPPED for one in seen):
            return _decoding({})
        raise XComNotFound(f"Task {task_id!r} pushed no {self.key} to map over")

    def identity(self, context: TemplateContext) -> str:
        texts = context["ti"].fetch(self.operator.task_id, self.key, self._index_for(context)).values()
        return repr([identity_of_text([text], 0) for text in texts])

    def _index_for(self, context: TemplateContext) -> int | None:
        """Return which of the task's instances the reader gets the value of. None is for all of them."""
        ti, source = context["ti"], self.operator
        group = source.task_group.mapped_group if source.task_group else None
        if group and ti.task.task_group and ti.task.task_group.mapped_group is group:
            return int(ti.map_index)
        return None if group or source._expansion else UNMAPPED


# A runtime hands every attempt the same object, so only the first has to split it. Holding it keeps its id unique.
_recently_split: FIFOCache[int, tuple[object, Any]] = FIFOCache(KEPT_SPLITS)


def split_ahead(texts: Mapping[int, str], storage: SealingStorage) -> None:
    """Split a task's value now, for the forks that will each take one item."""
    if UNMAPPED not in texts:
        _decoding(texts)
        return
    # The keyring gives each attempt this same object.
    text = storage.keyring.open(texts[UNMAPPED]).text
    if id(text) not in _recently_split and is_plain_collection(whole := inlined(text, storage)):
        _split_once(text, lambda _: EncodedItems(whole))


def _items_of(pulled: str) -> Items:
    return _split_once(pulled, EncodedItems)


def _split_once(pulled: Whole, split: Callable[[Whole], Parts]) -> Parts:
    if (kept := _recently_split.get(id(pulled))) is None:
        kept = _recently_split[id(pulled)] = pulled, split(pulled)
    return cast(Parts, kept[1])


def _decoding(by_index: Mapping[int, str]) -> Items:
    indexes = _split_once(by_index.stored if isinstance(by_index, ReceivedValues) else by_index, list[int])

    def identity(index: int) -> str:
        # Telling an item from those before it is not reading them.
        look = by_index.peek if isinstance(by_index, ReceivedValues) else by_index.__getitem__
        return identity_of_text(list(map(look, indexes[: index + 1])), index)

    return LazyItems(len(indexes), lambda index: decode(by_index[indexes[index]]), identity)


class Derived(XComArg):
    how: Literal["sum", "min", "max"] = "sum"

    def __init__(self, sources: Sequence[XComArg]) -> None:
        for source in sources:
            if not isinstance(source, XComArg):
                raise TypeError(f"Only the outputs of tasks can be zipped or concatenated, not {source!r}")
        self.sources = sources

    def outputs(self) -> Iterator[TaskOutput]:
        for source in self.sources:
            yield from source.outputs()

    def length(self) -> Length:
        parts = tuple(source.length() for source in self.sources)
        return parts[0] if len(parts) == 1 else CombinedLength(self.how, parts)


class Mapped(Derived):
    def __init__(self, source: XComArg, function: Callable[[Any], Any]) -> None:
        super().__init__([source])
        self.function = function

    def items_in(self, context: TemplateContext) -> Items:
        items = self.sources[0].items_in(context)
        return LazyItems(len(items), lambda index: self.function(items[index]), items.identity)


class Zipped(Derived):
    def __init__(self, sources: Sequence[XComArg], fillvalue: Any) -> None:
        super().__init__(sources)
        self.fillvalue = fillvalue
        self.how = "min" if fillvalue is _NO_FILL else "max"

    def items_in(self, context: TemplateContext) -> Items:
        columns = [source.items_in(context) for source in self.sources]
        return LazyItems(
            (min if self.how == "min" else max)(map(len, columns)),
            lambda index: tuple(column[index] if index < len(column) else self.fillvalue for column in columns),
            lambda index: repr([column.identity(index) if index < len(column) else None for column in columns]),
        )


class Concatenated(Derived):
    def items_in(self, context: TemplateContext) -> Items:
        parts = [source.items_in(context) for source in self.sources]

        def locate(index: int) -> tuple[int, int]:
            for number, part in enumerate(parts):
                if index < len(part):
                    return number, index
                index -= len(part)
            raise IndexError(index)

        def item(index: int) -> Any:
            number, within = locate(index)
            return parts[number][within]

        def identity(index: int) -> str:
            number, within = locate(index)
            return f"{number} {parts[number].identity(within)}"

        return LazyItems(sum(map(len, parts)), item, identity)


def outputs_in(value: Any) -> Iterator[TaskOutput]:
    """Yield the task outputs anywhere inside an argument."""
    return (output for found in resolvables_in(value) for output in found.outputs())


def resolvables_in(value: Any) -> Iterator[Resolvable]:
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if type(item) in SCALARS or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Resolvable):
            yield item
        elif isinstance(item, list | tuple | set | frozenset):
            pending += item
        elif isinstance(item, dict):
            pending += item.values()
        elif not isinstance(item, Linkable | Mapping | type):
            pending += [getattr(item, name, None) for name in nested_fields(item)]


def nested_fields(value: Any) -> Sequence[str]:
    """Return the attributes that an object wants rendered, which any can name in `template_fields`."""
    fields = getattr(value, "template_fields", ())
    return fields if isinstance(fields, list | tuple) else ()

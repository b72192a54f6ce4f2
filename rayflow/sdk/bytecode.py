"""A function's bytecode, in one form for every Python release."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

IMPORT_NAME = dis.opmap["IMPORT_NAME"]
# They neither compute nor reach anything.
PADDING = frozenset({"CACHE", "EXTENDED_ARG", "KW_NAMES", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "RESUME"})
SPELLINGS = {
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_CLASSDEREF": "LOAD_DEREF",
    "LOAD_FROM_DICT_OR_DEREF": "LOAD_DEREF",
    "LOAD_SMALL_INT": "LOAD_CONST",
}
PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}


class Operation(NamedTuple):
    name: str
    argument: Any
    line: int | None
    column: int | None
    # Whether it can be reached from elsewhere than the operation before it.
    is_jump_target: bool


class ImportStatement(NamedTuple):
    # The number of leading dots.
    level: int
    module: str
    # What follows `import` in a `from` statement.
    members: tuple[str, ...]


@lru_cache(maxsize=4096)
def _operations(code: CodeType, file: str) -> tuple[Operation, ...]:
    found, is_target = [], False
    for one in dis.get_instructions(code):
        is_target = is_target or one.is_jump_target
        if one.opname in PADDING:
            continue
        name, argument = SPELLINGS.get(one.opname, one.opname), one.argval
        if name == "CALL_INTRINSIC_1":
            name = one.argrepr.removeprefix("INTRINSIC_")
        elif name == "BINARY_OP" and one.argrepr == "[]":
            name = "BINARY_SUBSCR"
        elif name == "BINARY_OP" and one.argrepr.endswith("="):
            name = "INPLACE_OP"
        line, column = (one.positions.lineno, one.positions.col_offset) if one.positions else (None, None)
        for part in zip(PAIRS[name], argument, strict=True) if name in PAIRS else [(name, argument)]:
            found.append(Operation(*part, line, column, is_target))
            is_target = False
    return tuple(found)


def operations(code: CodeType) -> tuple[Operation, ...]:
    return _operations(code, code.co_filename)


def import_statements(code: CodeType) -> Iterator[ImportStatement]:
    """Yield the code's own import statements, and not those of the functions within it."""
    # Most functions have none, and disassembling is slow.
    if IMPORT_NAME not in code.co_code[::2]:
        return
    steps = [step for step in dis.get_instructions(code) if step.opcode != dis.EXTENDED_ARG]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opcode == IMPORT_NAME:
            yield ImportStatement(level.argval, step.argval, members.argval or ())


def with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner_code(constant)

"""Files that map names to values: JSON, YAML and `.env`. They hold secrets, so no error quotes a value."""

import io
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import yaml
from dotenv.parser import parse_stream

from rayflow.model.api.file_formats import FileFormat, format_of
from rayflow.model.errors import InvalidError

_JSON_KEY_OR_BRACE = re.compile(r'("(?:[^"\\]|\\.)*")\s*(:)?|[{}]')
# JSON's numbers, but for those such as 1.10, which may be a version.
_NUMBER = re.compile(r"(?![1-9][0-9]*\.[0-9]+0$)-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_YAML_TAG = "tag:yaml.org,2002:"


class _BadLine(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def read_entries(file: Path, default: FileFormat) -> dict[str, Any]:
    """Read a file of names and values.

    The values are plain data, in which a number may be `msgspec.Raw`. `as_text` gives any as it was typed.
    """
    parse = {FileFormat.JSON: _json, FileFormat.YAML: _yaml, FileFormat.ENV: _env}[format_of(file, default)]
    try:
        content = file.read_bytes()
        # PowerShell's `>` writes UTF-16.
        entries = parse(io.StringIO(content.decode(json.detect_encoding(content)), newline=None).read())
    except _BadLine as error:
        raise InvalidError(f"{file}, {error}") from None
    except UnicodeDecodeError:
        raise InvalidError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise InvalidError(f"{file} is nested too deeply") from None
    except OSError as error:
        raise InvalidError(f"Cannot read {file}: {error.strerror}") from None
    if not isinstance(entries, dict):
        raise InvalidError(f"{file} must map names to values")
    return entries


def as_text(value: Any) -> str:
    """Return text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else _as_json(value)


def _as_json(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {_as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    return bytes(value).decode() if isinstance(value, msgspec.Raw) else json.dumps(value)


def _refuse_repeats(names: Iterable[tuple[str, int]]) -> None:
    """Raise if a name occurs twice. Each comes with its line."""
    first: dict[str, int] = {}
    for name, line in names:
        if name in first:
            raise _BadLine(line, f"{name!r} is repeated from line {first[name]}. Keep one of the two.")
        first[name] = line


def _json(text: str) -> Any:
    try:
        entries = json.loads(text, parse_int=msgspec.Raw, parse_float=msgspec.Raw)
    except json.JSONDecodeError as error:
        raise _BadLine(error.lineno, f"this is not valid JSON at column {error.colno} ({error.msg})") from None
    # The parser does not say where a key is.
    objects, line, counted = list[list[tuple[str, int]]](), 1, 0
    for token in _JSON_KEY_OR_BRACE.finditer(text):
        line, counted = line + text.count("\n", counted, token.start()), token.start()
        if token[0] == "{":
            objects.append([])
        elif token[0] == "}":
            _refuse_repeats(objects.pop())
        elif token[2]:
            objects[-1].append((json.loads(token[1]), line))
    return entries


class _AsTypedLoader(yaml.SafeLoader):
    """Reads YAML with its scalars as they were typed.

    A scalar is a number or a boolean only if it can hardly mean anything else. So `01234` and `NO` are text.
    """

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)
        if tag.removeprefix(_YAML_TAG) in ("map", "seq", "merge", "null", "str"):
            return tag
        return tag if value.lower() in ("true", "false") or _NUMBER.fullmatch(value) else f"{_YAML_TAG}str"

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _BadLine(key.start_mark.line + 1, "a name must be text. Quote a value that starts with {{.")
            if key.tag != f"{_YAML_TAG}merge":
                key.tag = f"{_YAML_TAG}str"
        _refuse_repeats((key.value, key.start_mark.line + 1) for key, _ in node.value)
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            for _, value in node.value:
                if value.tag.removeprefix(_YAML_TAG) in ("null", "bool"):
                    value.tag = f"{_YAML_TAG}str"  # An entry is text, so `name:` is the empty one.
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag.removeprefix(_YAML_TAG) in ("int", "float") and _NUMBER.fullmatch(str(node.value)):
            return msgspec.Raw(node.value)
        with suppress(ValueError, KeyError):
            if node.tag.removeprefix(_YAML_TAG) in ("map", "seq", "null", "str", "int", "float", "bool"):
                return super().construct_object(node, deep=True)
        raise _BadLine(node.start_mark.line + 1, "this tag cannot be used. Quote a value that starts with !.")


def _yaml(text: str) -> Any:
    try:
        entries = yaml.load(text, _AsTypedLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        advice = "Indent with spaces, keep to one document, and quote a value that has special characters."
        raise _BadLine(mark.line + 1 if mark else 1, f"this is not valid YAML. {advice}") from None
    except yaml.reader.ReaderError as error:
        raise _BadLine(text.count("\n", 0, error.position) + 1, "YAML allows no control characters") from None
    return {} if entries is None else entries


def _env(text: str) -> dict[str, str]:
    entries, names = {}, []
    for name, value, original, is_malformed in parse_stream(io.StringIO(text)):
        # A statement starts with the empty lines before it.
        line = original.line + original.string.removesuffix(original.string.lstrip()).count("\n")
        if is_malformed or (name is not None and value is None):
            raise _BadLine(line, "this is not NAME=VALUE. Close each quote, and write nothing but a comment after it.")
        if name is not None and value is not None:
            entries[name] = value
            names.append((name, line))
    _refuse_repeats(names)
    return entries


def env_line(name: str, value: str) -> str:
    """Return a line of a `.env` file, quoted only where it must be, since Airflow would keep the quotes."""
    if re.search(r"""\s#|^['"\s]|\s$|\n""", value):
        value = "'" + re.sub(r"[\\']", r"\\\g<0>", value) + "'"
    return f"{name}={value}"

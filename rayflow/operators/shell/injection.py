"""Refusing shell injection: whoever may trigger a run may not thereby run commands.

The check is on the finished command, so no filter, macro or Python code can hide a value from it. A character is
refused when Bash would act on it, the author did not write it, and the trigger's text can account for it. A value
counts as the trigger's text if the task that made it had read any, whatever that task did with it.
"""

import base64
import html
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from types import CodeType
from typing import Any

from rayflow.operators.shell.syntax import read_syntax
from rayflow.sdk.context.trigger_input import TriggerText
from rayflow.sdk.exceptions import AirflowFailException

JINJA_TAG = re.compile(r"\{\{.*?\}\}|\{%.*?%\}|\{#.*?#\}", re.DOTALL)
# Native rendering, JSON or URL decoding can turn these into any character.
_ENCODED = re.compile(r"\\[xuUNn0-7]|%(?:0[aA]|2[2-9]|3[bBcCeE]|5[cC]|60|7[cC])")
_DECODERS: tuple[Callable[[Any], bytes], ...] = (
    base64.urlsafe_b64decode,
    bytes.fromhex,
    lambda text: html.unescape(text).encode(),
)
_WORD = re.compile(r"""[^\s;&|<>()'"]*""")


def refuse_injection(command: str, by_author: Sequence[bool], texts: Sequence[TriggerText]) -> None:
    """Fail the task if trigger input would be syntax in the command, or choose its program.

    `by_author` says, for each character of the command, whether the author wrote it.
    """
    syntax = read_syntax(command)
    for at in sorted(syntax.active):
        word = syntax.quoted_words.get(at)
        # A word that brings both of its own quotes is what the `quote` filter gives.
        if by_author[at] or (word and not any(by_author[word.start : word.stop])):
            continue
        for given in texts:
            if _accounts_for(given.text, command[at]):
                raise _refusal(given, f"would put the shell syntax {command[at]!r} into the Bash command")
    for at in syntax.command_names:
        if at < len(command) and not by_author[at]:
            end = next((index for index in range(at, len(command)) if by_author[index]), len(command))
            name = _WORD.match(command, at, end)[0].lower()  # type: ignore[index]
            for given in texts:
                if name and any(one is None or name in one.lower().split() for one in _readings(given.text)):
                    raise _refusal(given, "would choose the program that the Bash command runs")


def _accounts_for(text: str | None, character: str) -> bool:
    return any(one is None or character in one or _ENCODED.search(one) for one in _readings(text))


def _readings(text: str | None) -> Iterator[str | None]:
    """Yield the text, and what the template or the function that builds the command may have decoded it to."""
    yield text
    if not text:
        return
    for decode in _DECODERS:
        with suppress(ValueError):
            yield decode(text).decode()


def _refusal(given: TriggerText, problem: str) -> AirflowFailException:
    return AirflowFailException(
        f"Refused: {given.name} came from whoever triggered this run, and {problem}. Either pass it in the "
        """environment (env={"NAME": "{{ ... }}"}, and "$NAME" in the command), or quote it ({{ ... | quote }} with """
        "no quotes around it, or shlex.quote in Python). If everyone who can trigger this DAG may run commands, "
        "set allow_shell_from_trigger=True on the task"
    )


def constants_of(function: Any) -> Iterator[str]:
    """Yield the strings that the author wrote in a function, or in the variables that it names."""
    pending: list[Any] = [getattr(function, "__code__", None)]
    pending += [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, tuple):
            pending += item
        elif isinstance(item, CodeType):
            named = [function.__globals__.get(name) for name in item.co_names]
            pending += [*item.co_consts, *(value for value in named if isinstance(value, str))]


def find_authored(command: str, constants: Iterable[str], texts: Sequence[TriggerText]) -> list[bool]:
    """Tell which characters of a command that Python code built are within one of that code's constants."""
    known = [given.text for given in texts if given.text is not None]
    exposed = [text.lower() for text in known if not _only_quoted(text, command)]
    exposed += [given.raw.lower() for given in texts if given.raw]
    has_unread = any(given.text is None and given.raw is None for given in texts)
    by_author = [False] * len(command)
    for constant in set(constants):
        for piece in filter(None, re.split(rf"{JINJA_TAG.pattern}|\{{\w*\}}|%s", constant, flags=re.DOTALL)):
            # A piece that the trigger's text has too proves nothing about who wrote it. Nor may one that recurs.
            is_doubtful = has_unread and command.count(piece) > constant.count(piece)
            if not (is_doubtful or any(piece.strip().lower() in text for text in exposed)):
                for match in re.finditer(re.escape(piece), command):
                    by_author[match.start() : match.end()] = [True] * len(piece)
    for text in known:
        for match in re.finditer(re.escape(quoted := shlex.quote(text)), command):
            if quoted != text and _only_quoted(text, command):
                by_author[match.start() : match.end()] = [False] * len(quoted)
    return by_author


def _only_quoted(text: str, command: str) -> bool:
    quoted = shlex.quote(text)
    return quoted != text and quoted in command and (len(text) == 1 or text not in command.replace(quoted, ""))

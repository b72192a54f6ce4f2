"""Ignore files. Each applies to its own folder and everything below."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Literal

from pathspec import GitIgnoreSpec

from rayflow.model.errors import InvalidError

# "either" takes a line for a glob if it can be one, and "mostly regexp" only if it is no valid expression.
Syntax = Literal["glob", "regexp", "either", "mostly regexp", "git"]
# Airflow 2 reads expressions and Airflow 3 globs. As a glob, a line with one of these would match no Python file.
_ONLY_AN_EXPRESSION = re.compile(r"^\^|\$$|\\[.dw/]|\||\.\+|\.\*[\w(-]|^\.\*/.|[/_)-]\.\*")
_END = "\x01"
# Whether a path is ignored, or None when the file says nothing about it.
Matcher = Callable[[str], bool | None]


@dataclass(frozen=True)
class IgnoreRules:
    """The rules in force in one folder. Paths are relative to the top folder, and a folder's ends in a slash."""

    matchers: tuple[Matcher, ...] = ()
    # Stands for the files that they came from.
    digest: str = ""

    def with_file(self, file: Path, prefix: str, syntax: Syntax = "glob") -> "IgnoreRules":
        """Add the rules of `file`, if it exists. `prefix` is the path of its folder."""
        if not file.is_file():
            return self
        text = file.read_text(encoding="utf-8-sig", errors="replace")
        if "\0" in text:
            raise InvalidError("None of its rules apply, since it is not UTF-8 text. Save it as UTF-8")
        matchers = [_as_git_does(text)] if syntax == "git" else _as_airflow_does(text, syntax)
        digest = hashlib.sha256(f"{self.digest}\0{prefix}\0{syntax}\0{text}".encode(errors="replace")).hexdigest()
        return IgnoreRules((*(partial(_below, prefix, matcher) for matcher in matchers), *self.matchers), digest)

    def ignores(self, path: str) -> bool:
        return next((ignored for matcher in self.matchers if (ignored := matcher(path)) is not None), False)


def _as_git_does(text: str) -> Matcher:
    """Read the rules of a `.gitignore` file.

    Compiled only once it is needed, since what was decided about a folder is remembered.
    """
    compiled = cache(lambda: _globs(list(filter(_is_valid_for_git, text.splitlines()))))
    return lambda path: compiled()(path)


def _as_airflow_does(text: str, syntax: Syntax) -> list[Matcher]:
    lines = [rule for line in text.splitlines() if (rule := re.sub(r"\s*(?<!\\)#.*", "", line).strip())]
    try:
        expressions = [line for line in lines if _is_expression(line, syntax)]
        return [_expressions(expressions), _globs([line for line in lines if line not in expressions])]
    except (re.error, ValueError) as error:
        kind = syntax if syntax in ("glob", "regexp") else "pattern"
        raise InvalidError(f"None of its rules apply, since one is not a valid {kind}: {error}") from None


def _is_expression(line: str, syntax: Syntax) -> bool:
    if syntax == "either":
        return not line.startswith(("*", "!")) and bool(_ONLY_AN_EXPRESSION.search(line))
    if syntax == "mostly regexp":
        try:
            return bool(re.compile(line)) and not line.startswith("!")
        except re.error:
            return False
    return syntax == "regexp"


def _is_valid_for_git(line: str) -> bool:
    """Return whether a line is a pattern. Git passes over one that is not."""
    try:
        GitIgnoreSpec.from_lines([line])
    except (re.error, ValueError):
        return False
    return True


def _below(prefix: str, matcher: Matcher, path: str) -> bool | None:
    return matcher(path.removeprefix(prefix))


def _globs(lines: list[str]) -> Matcher:
    """Compile glob rules, of which the last line that matches decides, as in git.

    pathspec would also let a line match all that is below a folder, and then rank lines in a way of its own, which gets
    `*` followed by `!*/` wrong. A mark at the end of both the line and the path makes it match that path alone.
    """
    rules = []
    for line in (re.sub(r"(?<!\\) +$", "", line) for line in reversed(lines)):
        glob = re.sub(r"/\*\*$", "/**/*", line.removesuffix("/"))
        # Leading spaces count in git. The releases of pathspec that dbt allows would strip them.
        glob = re.sub(r"^(\s)", r"\\\1", glob)
        if glob.lstrip("!"):
            rules += [(one, line.endswith("/")) for one in GitIgnoreSpec.from_lines([glob + _END]).patterns]

    def matcher(path: str) -> bool | None:
        is_folder, marked = path.endswith("/"), path.removesuffix("/") + _END
        matching = (one for one, needs_folder in rules if (is_folder or not needs_folder) and one.match_file(marked))
        return next((one.include for one in matching), None)

    return matcher


def _expressions(lines: list[str]) -> Matcher:
    patterns = [re.compile(line) for line in lines]
    return lambda path: any(pattern.search(path.removesuffix("/")) for pattern in patterns) or None

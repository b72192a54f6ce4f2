"""Which characters of a Bash command are syntax rather than data. Where that is unclear, they count as syntax."""

import re
from dataclasses import dataclass, field

SPECIAL = frozenset(";&|<>()$`\\'\"\n#")

# What `shlex.quote` gives.
_QUOTED_WORD = re.compile(r"""'(?:'"'"'|[^'])*'""")
_ESCAPED_STRING = re.compile(r"\$'(?:\\.|[^'\\])*'?", re.DOTALL)
_BACKTICKS = re.compile(r"`(?:\\.|[^`\\])*`?", re.DOTALL)
_HERE_DOCUMENT = re.compile(r"""<<-?[ \t]*((?:[^\s;&|<>()]|(?<=['"]) (?=\w+['"]))+)""")
# After one of these, the next word is still the name of a command.
_PREFIX = re.compile(r"\w+=|(?:then|do|else|elif|if|while|until|time|sudo|env|exec|nohup|command|eval|xargs|!|\{)\s")
# These run their arguments or their input as code, so the quotes that Bash removes protect nothing.
_INTERPRETER = re.compile(
    r"(?<![\w.-])(?:(?:eval|ssh|su|watch|trap|parallel)\s"
    r"|(?:ba|da|z|k)?sh(?:\s+-\S+)*?(?:\s+-\w*[cs]\b|\s*<|\s*$)"
    r"|(?:python[\d.]*|perl|ruby|node|Rscript)(?:\s+-\S*)*?(?:\s+-[ce]\b|\s*<<))"
)


@dataclass
class Syntax:
    """Positions in a command."""

    active: set[int] = field(default_factory=set)
    # For each quote mark of a single-quoted word, the span of that word.
    quoted_words: dict[int, range] = field(default_factory=dict)
    command_names: list[int] = field(default_factory=list)


def read_syntax(command: str) -> Syntax:
    return _Reader(command).read()


class _Reader:
    def __init__(self, command: str) -> None:
        self.text = command
        self.syntax = Syntax()
        self.at = 0
        # The double quotes and parentheses that are open.
        self.open: list[str] = []
        self.expects_command = self.starts_word = True
        self.here_documents: list[tuple[str, bool]] = []
        self.statement_start = 0
        # The statement so far, without what is quoted.
        self.bare = ""

    def read(self) -> Syntax:
        while self.at < len(self.text):
            if self.open[-1:] == ['"']:
                self._in_double_quotes()
            else:
                self._unquoted()
        self._end_statement()
        return self.syntax

    def _take(self, count: int, active: frozenset[str] | str = SPECIAL) -> None:
        end = min(self.at + count, len(self.text))
        self.syntax.active.update(index for index in range(self.at, end) if self.text[index] in active)
        self.at = end

    def _starts(self, *prefixes: str) -> bool:
        return self.text.startswith(prefixes, self.at)

    def _expansion(self) -> bool:
        """Read what means the same inside double quotes and outside."""
        if match := _BACKTICKS.match(self.text, self.at):
            self._take(len(match[0]))
        elif self._starts("$(("):
            self.open += "(("
            self.expects_command = False
            self._take(3)
        elif self._starts("$("):
            self.open.append("(")
            self.expects_command = self.starts_word = True
            self._take(2)
        else:
            return False
        return True

    def _in_double_quotes(self) -> None:
        if self._expansion():
            return
        if self._starts("\\$", "\\`", '\\"', "\\\\", "\\\n"):
            self._take(1)
            self.at += 1
        elif self._starts('"'):
            self.open.pop()
            self.starts_word = False
            self._take(1)
        else:
            self._take(1, "" if self._starts("$ ", '$"') else "$")

    def _unquoted(self) -> None:
        text, at = self.text, self.at
        character = text[at]
        if character in " \t\n;&|()<>":
            self._separator(character)
            return
        starts_word, self.starts_word = self.starts_word, False
        if character == "#" and starts_word:
            self._take((text.find("\n", at) + 1 or len(text) + 1) - 1 - at, "")
            self.syntax.active.add(at)
            return
        if self._starts("\\\n"):
            self.starts_word = starts_word
        elif starts_word and self.expects_command and not _PREFIX.match(text, at):
            self.expects_command = False
            self.syntax.command_names.append(at + self._starts("'", '"'))
        if self._expansion():
            return
        if character == "\\":
            self._take(1)
            self.at += 1
        elif match := _ESCAPED_STRING.match(text, at):
            self._take(len(match[0]), "'\\")
        elif match := _QUOTED_WORD.match(text, at):
            word = range(*match.span())
            marks = {index for index in word if text[index] == "'"}
            self.syntax.quoted_words |= dict.fromkeys(marks, word)
            self._take(len(word), "'")
        else:
            if character == '"':
                self.open.append(character)
            self.bare += character
            self._take(1, "\"'$")

    def _separator(self, character: str) -> None:
        text, at = self.text, self.at
        self.starts_word = True
        self.bare += character
        is_redirection = text[at - 1 : at] in ("<", ">") or self._starts("&>")
        if self._starts("<<<"):
            self._take(3)
        elif self.open[-2:] != ["(", "("] and (match := _HERE_DOCUMENT.match(text, at)):
            delimiter = re.sub(r"""['"\\]""", "", match[1])
            self.here_documents.append((delimiter, delimiter == match[1]))
            self.bare += "<"
            self._take(len(match[0]))
        elif character in "()":
            self.open = [*self.open, "("] if character == "(" else self.open[:-1]
            self.expects_command = character == "(" and text[at - 1 : at] not in ("=", "(")
            self._take(1)
        else:
            ends_statement = character in ";\n" or self._starts("&&", "||")
            self.expects_command |= character in ";\n" or (character in "&|" and not is_redirection)
            self._take(1)
            while character == "\n" and self.here_documents:
                self._here_document(*self.here_documents.pop(0))
            if ends_statement and not self.here_documents and not self.open:
                self._end_statement()

    def _here_document(self, delimiter: str, expands: bool) -> None:
        end = re.compile(rf"^\t*{re.escape(delimiter)}$", re.MULTILINE).search(self.text, self.at)
        self._take((end.start() if end else len(self.text)) - self.at, "$`\\" if expands else "")
        # A value can end the document early, by holding the delimiter on a line of its own.
        self.syntax.active.add(self.at - 1)
        self._take(len(end[0]) if end else 0)

    def _end_statement(self) -> None:
        if _INTERPRETER.search(self.bare.rstrip(";&|\n")):
            statement = range(self.statement_start, min(self.at, len(self.text)))
            self.syntax.active.update(index for index in statement if self.text[index] in SPECIAL)
            for index in statement:
                self.syntax.quoted_words.pop(index, None)
        self.statement_start, self.bare = self.at, ""

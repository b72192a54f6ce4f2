"""Markdown and code as HTML. What would take too long to format is shown as plain text."""

import inspect
import re
import textwrap
from collections.abc import Callable
from functools import lru_cache

from markdown_it import MarkdownIt
from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers.python import PythonLexer

from rayflow.operations.checks import sandbox

# Even the worst text of the first length is quick. One past the second is never formatted.
SHORT, LONGEST_FORMATTED = 2000, 100_000
SECONDS = 1

# An image would be a request to another host.
_markdown = MarkdownIt("js-default").disable("image")
for _cell in ("th", "td"):
    # The usual cell has a style attribute, which the content security policy refuses.
    _markdown.add_render_rule(f"{_cell}_open", lambda _, tokens, index, *rest: f"<{tokens[index].tag}>")


def markdown(text: str | None) -> Markup:
    html = _formatted(_from_markdown, text or "")
    return Markup("<pre>{}</pre>").format(text) if html is None else Markup(html)


def docs(text: str) -> Markup:
    """Format a `doc_md`, without the indent of a docstring. Under an opening list item, an indent is nesting."""
    return markdown(text if re.match(r"([-*+]|\d+[.)]) ", text) else inspect.cleandoc(text))


def code_lines(source: str) -> list[Markup]:
    if (coloured := _formatted(_coloured, source)) is None:
        return list(map(Markup.escape, source.splitlines()))
    return list(map(Markup, coloured.removesuffix("\n").split("\n")))


def _formatted(to_html: Callable[[str], str], text: str) -> str | None:
    if len(text) > LONGEST_FORMATTED:
        return None
    return to_html(text) if len(text) <= SHORT else _within_limits(to_html, text)


@lru_cache(maxsize=16)
def _within_limits(to_html: Callable[[str], str], text: str) -> str | None:
    try:
        return sandbox.call("Formatting", SECONDS, _unless_huge, to_html, text)
    except sandbox.PastLimitError:
        return None


def _unless_huge(to_html: Callable[[str], str], text: str) -> str | None:
    """Format a text, or return None if the HTML is huge, as a link that is referred to often can make it."""
    html = to_html(text)
    return html if len(html) <= 20 * LONGEST_FORMATTED else None


def _from_markdown(text: str) -> str:
    html: str = _markdown.render(textwrap.dedent(text))
    return html


def _coloured(source: str) -> str:
    return highlight(source, PythonLexer(stripnl=False), HtmlFormatter(nowrap=True))

"""The Artifacts tab of a task instance."""

import re
from typing import Any, NamedTuple

from rayflow.model.errors import InvalidError, NotFoundError
from rayflow.model.records import StoredArtifact, Table
from rayflow.operations.experiments import artifacts
from rayflow.operations.experiments.records import Recorded
from rayflow.operations.lookups import missing
from rayflow.server.ui.paging import Pager
from rayflow.storage.files import Storage

ON_A_PAGE = 12
# In bytes: of one that is shown among others, and of Markdown that is shown at all.
LARGEST_AMONG_OTHERS, LARGEST_MARKDOWN = 1 << 20, 1 << 20
PREVIEW_ROWS, MOST_COLUMNS = 10, 200
_GAP = re.compile(r"\S   +\S")
_MARKDOWN = re.compile(r"^(#+ |[-*] |```|~~~|\|)|\*\*|\]\(| \| ", re.MULTILINE)


class Preview(NamedTuple):
    name: str
    stored: StoredArtifact
    # What the page itself shows. The browser fetches the other kinds.
    text: str | None = None
    table: Table | None = None
    # Of the whole table.
    rows: int = 0
    problem: str | None = None

    @property
    def is_aligned(self) -> bool:
        """Whether its text is in columns of spaces, as a printed report is, which Markdown would run together."""
        return bool(self.text and _GAP.search(self.text) and not _MARKDOWN.search(self.text))


def page_of(storage: Storage, recorded: Recorded, only: str | None, pager: Pager) -> dict[str, Any]:
    """Show a page of the artifacts or, with `only`, one by itself, in which case the pages are of its rows."""
    if only is not None:
        found = artifacts.Found(only, *recorded.artifacts.get(only) or missing("artifact", only))
        preview = _preview(storage, found, slice(pager.offset, pager.offset + pager.size))
        return {"previews": [preview], "total": preview.rows, "only": only}
    pager.size = ON_A_PAGE
    named = [artifacts.Found(name, *one) for name, one in recorded.artifacts.items() if pager.finds(name)]
    previews = [
        _preview(storage, one, slice(PREVIEW_ROWS))
        if one.stored.size <= LARGEST_AMONG_OTHERS
        else Preview(one.name, one.stored)
        for one in pager.cut(named)
    ]
    return {"previews": previews, "total": len(named), "only": None}


def _preview(storage: Storage, found: artifacts.Found, rows: slice) -> Preview:
    bare = Preview(found.name, found.stored)
    try:
        if found.stored.kind == "table":
            table = artifacts.table(storage, found)
            part = Table(table.columns[:MOST_COLUMNS], [row[:MOST_COLUMNS] for row in table.rows[rows]])
            return bare._replace(table=part, rows=len(table.rows))
        if found.stored.kind == "markdown" and found.stored.size <= LARGEST_MARKDOWN:
            return bare._replace(text=b"".join(artifacts.contents(storage, found)).decode(errors="replace"))
    except (InvalidError, NotFoundError) as error:
        return bare._replace(problem=str(error))
    return bare

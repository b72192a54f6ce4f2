"""The files and folders in a task's values, as its page lists them."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from rayflow.model.errors import ForbiddenError, NotFoundError
from rayflow.operations.xcoms import files
from rayflow.server.ui.paging import Pager
from rayflow.storage.files import Storage
from rayflow.storage.packs import Entry, StoredPath

# Beside the values themselves. The rest are a link away.
PATHS_OF_A_VALUE = 20
FILES_OF_A_FOLDER = 20
OPENED_FOLDERS = 5


@dataclass
class Listed:
    number: int
    stored: StoredPath
    # Those of a folder's files that are shown.
    entries: list[Entry] = field(default_factory=list)


@dataclass
class Listing:
    paths: list[Listed]
    total: int


def previews(storage: Storage, values: Iterable[tuple[str, str]]) -> dict[str, Listing]:
    """List the first files of each value that has any, by key. Each value is given as its key and its shown text."""
    found, folders_left = {}, OPENED_FOLDERS
    for key, text in values:
        with suppress(
            NotFoundError, ForbiddenError
        ):  # The value is still worth showing, and a download says what is wrong.
            if paths := files.paths_in(storage, text):
                shown = [Listed(number, stored) for number, stored in enumerate(paths[:PATHS_OF_A_VALUE])]
                found[key] = Listing(shown, len(paths))
                for folder in [one for one in shown if one.stored.is_folder][:folders_left]:
                    folders_left -= 1
                    folder.entries = files.files_of(storage, folder.stored, 0, FILES_OF_A_FOLDER)
    return found


def page_of(storage: Storage, text: str, number: int | None, pager: Pager) -> Listing:
    """List a page of a value's paths or, given the number of one, of that folder's files."""
    paths = files.paths_in(storage, text)
    if number is None:
        return Listing([Listed(at, stored) for at, stored in enumerate(pager.cut(paths), pager.offset)], len(paths))
    stored = files.numbered(paths, number)
    entries = files.files_of(storage, stored, pager.offset, pager.size) if stored.is_folder else []
    return Listing([Listed(number, stored, entries)], stored.files)

"""The files and folders in a task's value. Each has a number, which is its position in the value."""

from dataclasses import dataclass
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import StreamingResponse

from rayflow.model.dag_spec import RETURN_KEY, UNMAPPED
from rayflow.operations.lookups import InstanceName
from rayflow.operations.xcoms import files
from rayflow.server.inputs import MapIndex, Number
from rayflow.server.services import ServicesDep
from rayflow.server.transport.streaming import streamed
from rayflow.storage.files import Storage
from rayflow.storage.packs import StoredPath

router = APIRouter(prefix="/dags/{dag_id}/dagRuns/{dag_run_id}/taskInstances/{task_id}/files", tags=["XCom"])


@dataclass(kw_only=True)
class FileOrFolder:
    number: int
    name: str
    is_folder: bool
    file_count: int
    size: int


@dataclass
class FilesAndFolders:
    files: list[FileOrFolder]
    total_entries: int


@dataclass
class FolderEntry:
    path: str
    size: int


@dataclass
class FolderEntries:
    entries: list[FolderEntry]
    total_entries: int


async def _storage(services: ServicesDep, http: Request) -> Storage:
    return services.values.storage_for(http.auth)


UsersStorage = Annotated[Storage, Depends(_storage)]


def _paths(
    services: ServicesDep,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    key: str = RETURN_KEY,
    map_index: MapIndex = UNMAPPED,
) -> list[StoredPath]:
    with services.database.read() as conn:
        text = files.find_value(conn, services.storage, InstanceName(dag_id, dag_run_id, task_id, map_index), key)
    return files.paths_in(services.values.masked, text)


Paths = Annotated[list[StoredPath], Depends(_paths)]


@router.get("")
def get_files(services: ServicesDep, paths: Paths, limit: Number = 50, offset: Number = 0) -> FilesAndFolders:
    page = paths[offset : offset + min(limit, services.settings.api.maximum_page_limit)]
    found = [
        FileOrFolder(
            number=number, name=files.shown(one.name), is_folder=one.is_folder, file_count=one.files, size=one.bytes
        )
        for number, one in enumerate(page, offset)
    ]
    return FilesAndFolders(found, len(paths))


@router.get("/{number}/entries")
def get_folder_entries(
    services: ServicesDep, storage: UsersStorage, paths: Paths, number: Number, limit: Number = 50, offset: Number = 0
) -> FolderEntries:
    """The files of a folder, at any depth."""
    stored = files.numbered(paths, number)
    page = files.files_of(storage, stored, offset, min(limit, services.settings.api.maximum_page_limit))
    return FolderEntries([FolderEntry(files.shown(entry.path), entry.size) for entry in page], stored.files)


@router.get("/{number}/download", response_class=StreamingResponse)
def download_file(storage: UsersStorage, paths: Paths, number: Number, path: str = "") -> Response:
    """A file, a folder as a tar file or, with `path`, one file of a folder."""
    stored, headers = files.numbered(paths, number), {"X-Content-Type-Options": "nosniff"}
    if stored.is_folder and not path:
        name, pieces = f"{stored.name}.tar", files.archive(storage, stored)
    else:
        entry = files.find_file(storage, stored, path)
        name, pieces = entry.path.rpartition("/")[2] or stored.name, files.contents(storage, stored, entry)
        headers["Content-Length"] = str(entry.size)
    headers["Content-Disposition"] = _attachment(files.shown(name))
    return streamed(pieces, "application/octet-stream", headers)


def _attachment(name: str) -> str:
    quoted = quote(name, safe="")
    return f'attachment; filename="{name}"' if quoted == name else f"attachment; filename*=UTF-8''{quoted}"

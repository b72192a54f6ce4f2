"""A pickle that carries the files of its paths, as a tar archive after it. Checkpoints are stored so."""

import tarfile
import tempfile
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from rayflow.sdk.files.listings import real
from rayflow.sdk.files.pack_writer import attempt_folders
from rayflow.sdk.runtime import TaskRuntime
from rayflow.sdk.values import pickles


def write_with_files(runtime: TaskRuntime, name: str, value: Any) -> None:
    def if_it_vanishes(one: Any) -> Path | None:
        is_here = type(one) is type(Path()) and any(map(real(one).is_relative_to, attempt_folders(runtime)))
        return one if is_here and one.exists() else None

    pickled = pickles.Pickled(value, as_file=if_it_vanishes)
    if not pickled.files:
        runtime.storage.write(name, pickled.chunks())
        return

    def fill(file: IO[bytes]) -> None:
        for chunk in pickled.chunks():
            file.write(chunk)
        with tarfile.open(fileobj=file, mode="w|", dereference=True) as archive:
            for position, path in enumerate(pickled.files):
                archive.add(path, f"{position}/{real(path).name if path.name in ('', '..') else path.name}")

    runtime.storage.write_with(name, fill)


def write_folder(runtime: TaskRuntime, name: str, folder: Path) -> None:
    def fill(file: IO[bytes]) -> None:
        with tarfile.open(fileobj=file, mode="w|", dereference=True) as archive:
            archive.add(folder, ".")

    runtime.storage.write_with(name, fill)


def read_with_files(runtime: TaskRuntime, file: IO[bytes]) -> Any:
    return pickles.unpickle(file, _Attached(runtime, file).path)


def extract(runtime: TaskRuntime, file: IO[bytes]) -> Path:
    """Unpack the rest of the file, as a new folder that lasts as long as the attempt."""
    copy = Path(tempfile.mkdtemp(dir=runtime.scratch_folder()))
    with tarfile.open(fileobj=file, mode="r|") as archive:
        archive.extractall(copy, filter="data")
    return copy


class _Attached:
    def __init__(self, runtime: TaskRuntime, file: IO[bytes]) -> None:
        self._runtime, self._file = runtime, file

    @cached_property
    def _folder(self) -> Path:
        return extract(self._runtime, self._file)

    def path(self, position: int) -> Path:
        return next((self._folder / str(position)).iterdir())

"""The formats of files of Variables, Connections and pools."""

from enum import StrEnum
from pathlib import Path


class FileFormat(StrEnum):
    JSON = "json"
    YAML = "yaml"
    ENV = "env"


def format_of(file: Path, default: FileFormat) -> FileFormat:
    """Tell a file's format by the end of its name, or by the start for a name such as `.env.local`."""
    name, formats = file.name.lower(), {one.value: one for one in FileFormat} | {"yml": FileFormat.YAML}
    return formats.get(name.rpartition(".")[2], FileFormat.ENV if name.startswith(".env.") else default)

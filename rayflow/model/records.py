"""What an attempt records about itself besides its metrics, and the names that its params go by."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from rayflow.model.errors import InvalidError

LONGEST_NAME = 250
MOST_TAGS, LONGEST_TAG = 50, 100
ARTIFACTS = "artifacts"
DEEPEST = 6

Kind = Literal["image", "plotly", "table", "markdown", "html", "file"]
# The server opens what a task names, so a name must not lead out of its folder.
FileName = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\.[a-z0-9]{1,16}\Z")]

IMAGE_TYPES = {
    "png": "image/png",
    "jpg": "image/jpeg",
    "jpeg": "image/jpeg",
    "gif": "image/gif",
    "webp": "image/webp",
    "svg": "image/svg+xml",
}


class StoredArtifact(Struct, frozen=True, omit_defaults=True):
    kind: Kind
    file: FileName
    size: int
    # The script that draws it, which all the figures of one version of Plotly share.
    script: FileName | None = None

    @property
    def ending(self) -> str:
        return self.file.rpartition(".")[2]


class Records(Struct, omit_defaults=True):
    """An attempt's params and artifacts, by name. A param is a JSON scalar or a list of them."""

    params: dict[str, Any] = {}
    artifacts: dict[str, StoredArtifact] = {}

    def update(self, newer: "Records") -> None:
        self.params.update(newer.params)
        self.artifacts.update(newer.artifacts)


class Table(Struct):
    """The content of an artifact of the kind `table`."""

    columns: list[str]
    rows: list[list[Any]]


def artifact_path(attempt_id: int, file: str) -> str:
    return f"{ARTIFACTS}/{attempt_id}/{file}"


def script_path(file: str) -> str:
    return f"{ARTIFACTS}/scripts/{file}"


def check_name(what: str, name: object) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= LONGEST_NAME and name.isprintable()):
        raise ValueError(f"{what} must be printable text of 1 to {LONGEST_NAME} characters, not {name!r:.80}")


def checked_tags(tags: tuple[str, ...]) -> list[str]:
    """Return a run's tags, each once."""
    if len(unique := list(dict.fromkeys(tags))) > MOST_TAGS:
        raise InvalidError(f"A run can have {MOST_TAGS} tags, not {len(unique):,}")
    for tag in unique:
        if not (tag.strip() and len(tag) <= LONGEST_TAG and tag.isprintable()):
            raise InvalidError(f"A tag must be printable text of 1 to {LONGEST_TAG} characters, not {tag!r:.120}")
    return unique


def flattened(values: Mapping[Any, Any], prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested dicts, under names such as `optimizer.lr`."""
    for name, value in values.items():
        if isinstance(value, Mapping) and value and depth < DEEPEST:
            yield from flattened(value, f"{prefix}{name}.", depth + 1)
        else:
            yield f"{prefix}{name}", value

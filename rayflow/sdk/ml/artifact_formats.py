"""Turning what a task logs as an artifact into the bytes of a file that a browser can show without Python."""

import csv
import dataclasses
import io
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from rayflow.model.masking import MASK, Masker
from rayflow.model.masking.names import is_strong
from rayflow.model.records import IMAGE_TYPES, Kind, Table

LARGEST_BYTES = 32 << 20
MOST_CELLS = 1_000_000
MOST_CLASSES = 26
# Spreadsheets write semicolons where the comma is the decimal mark.
DELIMITERS = ",;\t"
AS_A_FILE = 'pass kind="file" to keep it as it is'
TEXT_KINDS: dict[str, Kind] = {"md": "markdown", "markdown": "markdown", "html": "html", "htm": "html"}
SIGNATURES = {"png": rb"\x89PNG", "jpg": rb"\xff\xd8\xff", "gif": rb"GIF8", "webp": rb"(?s)RIFF....WEBP"}
_SVG = re.compile(r"\s*(<\?xml[^>]*>\s*)?(<!DOCTYPE svg[^>]*>\s*)?<svg[^>]*\sxmlns=")
_HTML = re.compile(r"\s*<(!|[a-zA-Z][a-zA-Z0-9-]*[\s>/])")
_FILE_NAME = re.compile(rf"\S{{1,250}}\.({'|'.join([*IMAGE_TYPES, *TEXT_KINDS, 'csv'])})", re.IGNORECASE)


class Encoded(NamedTuple):
    kind: Kind
    ending: str
    data: bytes
    script: bytes | None = None


def encoded(name: str, content: Any, kind: Kind | None, masker: Masker) -> Encoded:
    try:
        made = _Encoder(name, kind, masker).encode(content)
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"The artifact {name!r}: {error}") from None
    if kind not in (None, made.kind):
        raise ValueError(f"The artifact {name!r} is of the kind {made.kind!r}, and cannot be made one of {kind!r}")
    if len(made.data) > LARGEST_BYTES:
        raise ValueError(f"The artifact {name!r}: {_too_large(len(made.data))}")
    return made


def _too_large(size: int) -> str:
    return f"it has {size:,} bytes, and the limit is {LARGEST_BYTES >> 20} MiB. Return a larger file as a Path."


class _Encoder:
    def __init__(self, name: str, kind: Kind | None, masker: Masker) -> None:
        self._name, self._kind, self._masker = name, kind, masker

    def encode(self, content: Any) -> Encoded:
        # By name, so that no library is imported only to find that the object is not one of its own.
        libraries = {base.__module__.partition(".")[0] for base in type(content).__mro__}
        if isinstance(content, os.PathLike) or (type(content) is str and _FILE_NAME.fullmatch(content)):
            return self._file(Path(content))
        if isinstance(content, str):
            return self._text(content, _ending(self._name))
        if isinstance(content, bytes | bytearray):
            return self._bytes(bytes(content), _ending(self._name))
        if "plotly" in libraries and hasattr(content, "to_json"):
            from plotly.offline import get_plotlyjs

            return Encoded("plotly", "json", self._masked(content.to_json()), get_plotlyjs().encode())
        if "PIL" in libraries:
            image = content if content.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else content.convert("RGB")
            return _png(lambda file: image.save(file, format="png"))
        if figure := _matplotlib_figure(content):
            return _png(lambda file: figure.savefig(file, format="png", dpi=144, bbox_inches="tight"))
        if table := self._table_of(content, libraries):
            return self._table(table)
        if hasattr(content, "tolist") and hasattr(content, "shape"):
            return _png(lambda file: _image_of(content).save(file, format="png"))
        return self._displayed(content)

    def _displayed(self, content: Any) -> Encoded:
        """Encode an object as a notebook would show it."""
        for method, ending in (("_repr_html_", "html"), ("_repr_markdown_", "md"), ("_repr_svg_", "svg")):
            if isinstance(text := getattr(content, method, lambda: None)(), str):
                return self._text(text, ending)
        if isinstance(data := getattr(content, "_repr_png_", lambda: None)(), bytes):
            return self._bytes(data, "png")
        raise TypeError(
            f"a {type(content).__name__} is not an image, a Matplotlib or Plotly figure, a table, a text or a Path"
        )

    def _file(self, path: Path) -> Encoded:
        if path.is_dir():
            raise ValueError(f"{path} is a folder. Return it from the task as a Path, or log its files one by one.")
        if (size := path.stat().st_size) > LARGEST_BYTES:
            raise ValueError(_too_large(size))
        return self._bytes(path.read_bytes(), _ending(path.name))

    def _bytes(self, data: bytes, ending: str) -> Encoded:
        if self._kind != "file":
            for image_ending, signature in SIGNATURES.items():
                if re.match(signature, data):
                    return Encoded("image", image_ending, data)
            if ending == "csv":
                return self._table(_table_of_csv(_decoded(data)))
            if ending in (*TEXT_KINDS, "svg") or self._kind in TEXT_KINDS.values():
                return self._text(_decoded(data), ending)
        if self._masker.seen_in(data):
            raise ValueError("it holds a secret, and any user may download an artifact")
        return Encoded("file", ending or "bin", data)

    def _text(self, text: str, ending: str) -> Encoded:
        if self._kind in (None, "image") and (ending == "svg" or _SVG.match(text)):
            return Encoded("image", "svg", self._masked(text))
        if (self._kind or TEXT_KINDS.get(ending) or ("html" if _HTML.match(text) else "markdown")) == "html":
            return Encoded("html", "html", self._masked(text))
        return Encoded("markdown", "md", self._masker.mask(text).encode(errors="replace"))

    def _masked(self, text: str) -> bytes:
        """Mask only the secrets that the attempt has seen, since a guess could break a script."""
        return self._masker.mask_seen(text).encode(errors="replace")

    def _table_of(self, content: Any, libraries: set[str]) -> Table | None:
        if "pandas" in libraries and hasattr(content, "shape"):
            _check_cells(content.size)
            frame = content.to_frame() if content.ndim == 1 else content
            # Numbers can be labels too, as those of classes are. Only a count of the rows says nothing.
            if any(frame.index.names) or frame.index.tolist() != list(range(len(frame))):
                frame = frame.reset_index(allow_duplicates=True)
            cells = frame.astype(object).where(frame.notna(), None)
            return Table(list(map(_heading, frame.columns)), cells.to_numpy().tolist())
        if libraries & {"polars", "pyarrow"} and hasattr(content, "columns"):
            _check_cells(content.shape[0] * content.shape[1])
            content = content.to_dicts() if "polars" in libraries else content.to_pylist()
        elif hasattr(content, "tolist") and self._is_table(content):
            content = content.tolist()
        if isinstance(content, Mapping):
            columns = [_cell(column) if hasattr(column, "tolist") else column for column in content.values()]
            if all(isinstance(one, list | tuple) for one in columns) and len(set(map(len, columns))) == 1:
                return Table(list(map(str, content)), [list(row) for row in zip(*columns, strict=True)])
            if not all(isinstance(one, Mapping) for one in columns):
                return Table(["name", "value"], [[name, value] for name, value in content.items()])
            content = [{"": name, **row} for name, row in content.items()]
        return _table_of_rows(content) if isinstance(content, list | tuple) else None

    def _is_table(self, array: Any) -> bool:
        if self._kind or getattr(array, "ndim", None) != 2:
            return self._kind == "table" or getattr(array, "ndim", None) == 1
        # Such as a confusion matrix, which as an image would be a dark smudge.
        return max(array.shape) <= MOST_CLASSES and str(getattr(array, "dtype", "")).endswith(("int32", "int64"))

    def _table(self, table: Table) -> Encoded:
        _check_cells(sum(map(len, table.rows)))
        width = max(len(table.columns), max(map(len, table.rows), default=0))
        columns = [*table.columns, *map(str, range(len(table.columns), width))]
        # A column of passwords is masked, and one of a tokenizer's tokens is not.
        is_secret = list(map(is_strong, columns))
        rows = []
        for row in table.rows:
            cells = [MASK if hidden else self._masked_cell(cell) for cell, hidden in zip(row, is_secret, strict=False)]
            if columns == ["name", "value"] and cells and is_strong(cells[0]):
                cells[1:] = [MASK]
            rows.append(cells + [None] * (width - len(cells)))
        return Encoded("table", "json", msgspec.json.encode(Table(list(map(self._masked_cell, columns)), rows)))

    def _masked_cell(self, value: Any) -> Any:
        cell = _cell(value)
        if isinstance(cell, float) and math.isinf(cell):  # JSON would make it a missing value.
            return str(cell)
        if cell is None or isinstance(cell, bool | int | float):
            return cell
        return self._masker.mask(str(cell)).encode(errors="replace").decode()


def _decoded(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise ValueError(f"it is not UTF-8 text. Save it as UTF-8, or {AS_A_FILE}.") from None


def _table_of_csv(text: str) -> Table:
    """Read CSV by the delimiter that gives its header the most columns."""

    def rows_by(delimiter: str) -> Iterator[list[str]]:
        return filter(None, csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True))

    # Excel's first line may name the delimiter.
    text = re.sub(r"\Asep=.(?=[\r\n])", "", text)
    try:
        columns, *rows = list(rows_by(max(DELIMITERS, key=lambda one: len(next(rows_by(one), ()))))) or [[]]
    except csv.Error as error:
        raise ValueError(f"it cannot be read as a table ({error}). Mend it, or {AS_A_FILE}.") from None
    # In a table of one column, a line with nothing in it but quotes is a missing value.
    return Table(columns, [list(row) for row in rows if row != [""] or len(columns) == 1])


def _heading(column: Any) -> str:
    """Name a column of pandas, which has a tuple for one of several levels."""
    return ".".join(filter(None, map(str, column))) if isinstance(column, tuple) else str(column)


def _fields_of(row: Any) -> Any:
    if not dataclasses.is_dataclass(type(row)):
        return row
    return {field.name: getattr(row, field.name) for field in dataclasses.fields(row) if field.repr}


def _table_of_rows(rows: Sequence[Any]) -> Table:
    rows = list(map(_fields_of, rows))
    if all(isinstance(row, Mapping) for row in rows):
        names = list(dict.fromkeys(name for row in rows for name in row))
        _check_cells(len(names) * len(rows))
        return Table(list(map(str, names)), [[row.get(name) for name in names] for row in rows])
    cells = map(_cell, rows)
    return Table(
        list(getattr(rows[0], "_fields", ())), [list(r) if isinstance(r, list | tuple) else [r] for r in cells]
    )


def _cell(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _check_cells(count: int) -> None:
    if count > MOST_CELLS:
        raise ValueError(
            f"a table can have {MOST_CELLS:,} cells, not {count:,}. Log a sample, or return it as a value."
        )


def _ending(name: str) -> str:
    found = re.search(r"\.([a-z0-9]{1,16})\Z", name.lower())
    return found[1] if found else ""


def _png(save: Callable[[io.BytesIO], object]) -> Encoded:
    save(file := io.BytesIO())
    return Encoded("image", "png", file.getvalue())


def _matplotlib_figure(content: Any) -> Any:
    """Return what has `savefig`: a figure, `pyplot`, or the figure of some axes or of a scikit-learn display."""
    figures = (content, getattr(content, "figure", None), getattr(content, "figure_", None))
    # A DataFrame has an attribute for each column, so this asks for more than the name.
    return next((one for one in figures if callable(getattr(one, "savefig", None))), None)


def _image_of(array: Any) -> Any:
    """Make an image of an array or a tensor, with its channels first or last. Values outside 0 to 255 are rescaled."""
    import numpy as np

    try:
        from PIL import Image
    except ImportError:
        raise ValueError("an array becomes an image by way of Pillow. Install it: pip install pillow") from None

    if hasattr(array, "detach"):
        array = array.detach().cpu()
        array = array.float() if array.is_floating_point() else array
    pixels = np.asarray(array)
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4) and pixels.shape[2] not in (1, 3, 4):
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[:, :, 0]
    if not (pixels.size and (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (3, 4)))):
        raise ValueError(f"an image has a height, a width and 1, 3 or 4 channels, not the shape {tuple(array.shape)}")
    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels.astype(float), posinf=0, neginf=0)
        low, high = pixels.min(), pixels.max()
        if low < 0 or high > 255:
            pixels = (pixels - low) / ((high - low) or 1) * 255
        elif high <= 1:
            pixels = pixels * 255
    return Image.fromarray(pixels.round().astype(np.uint8))

"""Numbers that a task reports as it goes, such as a loss."""

import math
import operator
import zlib
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, SupportsFloat, SupportsIndex

from rayflow.model.masking import Masker
from rayflow.model.protocol.work import Metric
from rayflow.model.records import check_name, flattened
from rayflow.sdk.runtime import running

NEXT_STEP = -1
# Well within a 64-bit column, so that the steps which follow it fit too.
LARGEST_STEP = 2**62
# A name that is masked stays so, and so a secret as ordinary as "train" or "postgres" is left in it.
SHORTEST_WORD_IN_NAMES = 16


def log_metric(name: str, value: SupportsFloat, step: SupportsIndex | None = None) -> None:
    """Record one point of a curve.

    With no step, it is the one after this name's last. Outside a task it does nothing, so scripts still run.
    """
    _log({name: value}, step)


def log_metrics(metrics: Mapping[str, Any], step: SupportsIndex | None = None) -> None:
    """Record one point of each of several curves, as `log_metric` does. Nested dicts give names such as `val.loss`."""
    if not isinstance(metrics, Mapping):
        raise TypeError(f"log_metrics takes a dict of numbers by name, not {metrics!r:.80}")
    _log(dict(flattened(metrics)), step)


def _log(metrics: Mapping[str, Any], step: SupportsIndex | None) -> None:
    numbers = {name: _number(name, value) for name, value in metrics.items()}
    at = NEXT_STEP if step is None else _step(step, next(iter(metrics), ""))
    if running:
        runtime, now = running[-1].runtime, datetime.now(UTC)
        masker = runtime.storage.masker()
        for name, number in numbers.items():
            runtime.log_metric(Metric(masked_name(name, masker), at, number, now))


def _number(name: str, value: Any) -> float | None:
    check_name("A metric's name", name)
    try:
        number = float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"The metric {name!r} must be one number, not {value!r:.80}") from None
    return number if math.isfinite(number) else None


def _step(step: SupportsIndex, name: str) -> int:
    try:
        whole = operator.index(step)
    except TypeError:
        raise TypeError(f"The step of the metric {name!r} must be a whole number, not {step!r:.80}") from None
    if not 0 <= whole <= LARGEST_STEP:
        raise ValueError(f"The step of the metric {name!r} must be from 0 to 2**62, not {step!r}")
    return whole


def masked_name(name: str, masker: Masker) -> str:
    """Mask the secrets in the name of a metric, a param or an artifact. Names that differ only in them stay apart."""
    if not masker.has_secrets:
        return name
    found = set[str]()
    masker.mask_seen(name, found)
    secrets = [one for one in found if len(one) >= SHORTEST_WORD_IN_NAMES or not one.isalpha()]
    if not secrets:
        return name
    return f"{Masker(secrets).mask_seen(name)}~{zlib.crc32(name.encode(errors='replace')) & 0xFFFFFF:06x}"

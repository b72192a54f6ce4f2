"""Numbers that a task reports as it goes, such as a loss."""

import math
import operator
import zlib
from datetime import UTC, datetime
from typing import SupportsFloat, SupportsIndex

from rayflow.model.masking import Masker
from rayflow.model.protocol.work import Metric
from rayflow.sdk.runtime import running

LONGEST_NAME = 250
NEXT_STEP = -1
# Well within a 64-bit column, so that the steps which follow it fit too.
LARGEST_STEP = 2**62
# A name that is masked stays so, and so a secret as ordinary as "train" or "postgres" is left in it.
SHORTEST_WORD_IN_NAMES = 16


def log_metric(name: str, value: SupportsFloat, step: SupportsIndex | None = None) -> None:
    """Record one point of a curve.

    With no step, it is the one after this name's last. Outside a task it does nothing, so scripts still run.
    """
    if not (isinstance(name, str) and 0 < len(name) <= LONGEST_NAME and name.isprintable()):
        raise ValueError(f"A metric's name must be printable text of 1 to {LONGEST_NAME} characters, not {name!r:.80}")
    try:
        number = float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"The metric {name!r} must be one number, not {value!r:.80}") from None
    if step is not None and not 0 <= operator.index(step) <= LARGEST_STEP:
        raise ValueError(f"The step of the metric {name!r} must be from 0 to 2**62, not {step!r}")
    if running:
        runtime = running[-1].runtime
        at = NEXT_STEP if step is None else operator.index(step)
        finite = number if math.isfinite(number) else None
        runtime.log_metric(Metric(_masked_name(name, runtime.storage.masker()), at, finite, datetime.now(UTC)))


def _masked_name(name: str, masker: Masker) -> str:
    """Mask the secrets in a metric's name. Names that differ only in their secrets stay apart."""
    if not masker.has_secrets:
        return name
    found = set[str]()
    masker.mask_seen(name, found)
    secrets = [one for one in found if len(one) >= SHORTEST_WORD_IN_NAMES or not one.isalpha()]
    if not secrets:
        return name
    return f"{Masker(secrets).mask_seen(name)}~{zlib.crc32(name.encode(errors='replace')) & 0xFFFFFF:06x}"

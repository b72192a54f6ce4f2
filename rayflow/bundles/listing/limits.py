"""Refusing code that is past the limits of a snapshot."""

import heapq
from collections import Counter
from collections.abc import Mapping

from rayflow.bundles.listing.folders import IGNORE_FILE, MIB
from rayflow.model.bundles import SnapshotLimits
from rayflow.model.errors import TooLargeError
from rayflow.settings import Settings

MOST_NAMED = 5
ADVICE = f"List what tasks do not need in {IGNORE_FILE}, and name data with File or Dir."


def limits_of(settings: Settings) -> SnapshotLimits:
    limits = settings.dag_processor
    return SnapshotLimits(limits.max_file_mib, limits.max_snapshot_mib, limits.max_snapshot_files)


def check_sizes(subject: str, sizes: Mapping[str, int], limits: SnapshotLimits) -> None:
    if len(sizes) > limits.files:
        folders = Counter(name.rpartition("/")[0] + "/" for name in sizes).most_common(MOST_NAMED)
        problem = (
            f"has more files than [dag_processor] max_snapshot_files, which is {limits.files}. The fullest folders are "
            + ", ".join(f"{name} ({count:,})" for name, count in folders)
        )
    elif max(sizes.values(), default=0) > limits.file_mib * MIB:
        problem = f"has a file larger than [dag_processor] max_file_mib, which is {limits.file_mib}"
    elif sum(sizes.values()) > limits.total_mib * MIB:
        problem = f"is larger than [dag_processor] max_snapshot_mib, which is {limits.total_mib}"
    else:
        return
    largest = heapq.nlargest(MOST_NAMED, sizes, key=sizes.__getitem__)
    listed = ", ".join(f"{name} ({sizes[name] / MIB:,.1f} MiB)" for name in largest)
    raise TooLargeError(f"{subject} {problem}. Its largest files are {listed}. {ADVICE}")

"""What a task leaves for people to look at: images, figures, tables and reports."""

import hashlib
import uuid
from typing import Any

from rayflow.model.records import Kind, Records, StoredArtifact, artifact_path, check_name, script_path
from rayflow.sdk.ml.metrics import masked_name
from rayflow.sdk.runtime import running
from rayflow.storage.files import Storage

MOST_ARTIFACTS = 1000


def log_artifact(name: str, content: Any, *, kind: Kind | None = None) -> None:
    """Keep an image, a Matplotlib or Plotly figure, a table, Markdown, HTML or a file, to be shown with the task.

    It replaces any of the same name. `kind` says whether a text is "markdown" or "html", if that is not plain from
    its start. Outside a task it does nothing, so scripts still run.
    """
    check_name("An artifact's name", name)
    if not running:
        return
    from rayflow.sdk.ml.artifact_formats import encoded  # Few tasks need it.

    attempt = running[-1]
    storage, known = attempt.runtime.storage, attempt.records.artifacts
    name = masked_name(name, storage.masker())
    if name not in known and len(known) >= MOST_ARTIFACTS:
        raise ValueError(f"A task can have {MOST_ARTIFACTS:,} artifacts, so there is no room for {name!r}")
    made = encoded(name, content, kind, storage.masker())
    # One that is logged at every epoch takes the room of one.
    earlier = known.get(name)
    is_alike = earlier and (earlier.kind, earlier.ending) == (made.kind, made.ending)
    file = earlier.file if earlier and is_alike else f"{uuid.uuid4().hex}.{made.ending}"
    storage.write(artifact_path(attempt.order.attempt_id, file), [made.data])
    script = _store_script(storage, made.script) if made.script else None
    attempt.record(Records(artifacts={name: StoredArtifact(made.kind, file, len(made.data), script)}))
    attempt.runtime.show_progress()


def _store_script(storage: Storage, script: bytes) -> str:
    file = f"{hashlib.sha256(script).hexdigest()[:32]}.js"
    if not storage.exists(script_path(file)):
        storage.write(script_path(file), [script])
    return file

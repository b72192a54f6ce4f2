"""An attempt's params and artifacts, as its outcome carries them."""

import msgspec

from rayflow.model.masking import Masker, Redactor
from rayflow.model.records import Records


def describe_records(records: Records, masker: Masker) -> str | None:
    """Write them as JSON. The task may have come to know a secret only after it had recorded a param that holds it."""
    if not (records.params or records.artifacts):
        return None
    if masker.has_secrets:
        redactor = Redactor(masker)
        records = Records({name: redactor.value(value) for name, value in records.params.items()}, records.artifacts)
    return msgspec.json.encode(records).decode()

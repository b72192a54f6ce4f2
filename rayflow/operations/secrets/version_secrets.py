"""Keeping secrets out of a DAG's stored versions.

Watchers' arguments are sealed, for the triggerer. A param's default is only masked, since tasks take it from the code.
"""

import json

from msgspec.structs import replace

from rayflow.model.assets import AssetCondition, AssetGroup, AssetSpec
from rayflow.model.dag_spec import DagSpec
from rayflow.model.deferral import TriggerSpec
from rayflow.model.envelopes import is_envelope
from rayflow.model.masking import MASK, redact
from rayflow.model.params import name_for_masking
from rayflow.operations.secrets import data_keys
from rayflow.operations.secrets.cipher import Cipher
from rayflow.storage.sealing import Keyring
from rayflow.store.db.database import Connection
from rayflow.store.definitions import versions


def sealed(conn: Connection, cipher: Cipher, spec: DagSpec) -> DagSpec:
    """Return the spec to store, with its secrets sealed or masked. Earlier versions that were never sealed are sealed
    too.
    """
    keyring = data_keys.keyring(conn, cipher)
    params = spec.header.params
    masked = {
        name: replace(one, default=redact(one.default, name_for_masking(params, name))) for name, one in params.items()
    }
    spec = replace(spec, header=replace(spec.header, params=masked))
    if (result := _sealed_spec(keyring, spec)) is not spec:
        for version_id, earlier in versions.with_plain_watchers(conn, spec.header.dag_id).items():
            versions.rewrite(conn, version_id, _sealed_spec(keyring, earlier))
    return result


def _sealed_spec(keyring: Keyring, spec: DagSpec) -> DagSpec:
    schedule = spec.header.schedule
    if schedule.assets is None or (assets := _sealed_condition(keyring, schedule.assets)) == schedule.assets:
        return spec
    return replace(spec, header=replace(spec.header, schedule=replace(schedule, assets=assets)))


def _sealed_condition(keyring: Keyring, condition: AssetCondition) -> AssetCondition:
    if isinstance(condition, AssetGroup):
        return replace(condition, parts=tuple(_sealed_condition(keyring, part) for part in condition.parts))
    if isinstance(condition, AssetSpec):
        return replace(condition, watchers={name: _sealed(keyring, one) for name, one in condition.watchers.items()})
    return condition


def _sealed(keyring: Keyring, trigger: TriggerSpec) -> TriggerSpec:
    if is_envelope(trigger.kwargs):
        return trigger
    return replace(trigger, kwargs=keyring.to_envelope(trigger.kwargs, json.dumps(MASK), ()))

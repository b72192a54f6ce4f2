"""A run's conf: sealed when it holds a secret, masked for people, and whole for tasks."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from rayflow.model import envelopes
from rayflow.model.access import Right, User
from rayflow.model.dag_spec import ParamSpec
from rayflow.model.errors import ForbiddenError
from rayflow.model.masking import MASK, Masker, Redactor, may_hold_secrets, redact, redact_throughout
from rayflow.model.masking.restoring import has_mask, refuse_damaged_masks, refuse_masks, restore
from rayflow.model.params import name_for_masking
from rayflow.operations.secrets import data_keys
from rayflow.operations.secrets.cipher import Cipher
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record

Params = Mapping[str, ParamSpec]


def to_stored(
    conn: Connection, cipher: Cipher | None, params: Params, conf: Mapping[str, Any], secrets: Iterable[str] = ()
) -> str:
    """Return the text to store for a conf, sealed if it holds a secret.

    `secrets` are those that its sender knows to be in it. A database that is thrown away needs no cipher.
    """
    text = msgspec.json.encode(conf).decode()
    if cipher is None:
        return text

    def masked_by(redactor: Redactor) -> Any:
        return redactor.value({key: redactor.value(item, name_for_masking(params, key)) for key, item in conf.items()})

    masked, found = redact_throughout(masked_by, Masker(secrets))
    shown_text = text if masked == conf else msgspec.json.encode(masked).decode()
    return data_keys.keyring(conn, cipher).to_envelope(text, shown_text, found)


def shown(stored: str) -> dict[str, Any]:
    """Return a stored conf with its secrets masked. One that was stored before confs were sealed is masked only now."""
    text = envelopes.shown(stored)
    conf: dict[str, Any] = json.loads(text)
    return {key: redact(value, key) for key, value in conf.items()} if may_hold_secrets(text) else conf


def whole(conn: Connection, cipher: Cipher, stored: str) -> dict[str, Any]:
    conf: dict[str, Any] = json.loads(data_keys.keyring(conn, cipher).open(stored).text)
    return conf


def shown_params(params: Params) -> dict[str, ParamSpec]:
    return {name: _shown_param(param, name_for_masking(params, name)) for name, param in params.items()}


def _shown_param(param: ParamSpec, name: str) -> ParamSpec:
    schema = dict(param.schema)
    for keyword in schema.keys() & {"const", "default"}:
        schema[keyword] = redact(schema[keyword], name)
    for keyword in schema.keys() & {"enum", "examples"}:
        if isinstance(schema[keyword], list):
            schema[keyword] = [redact(one, name) for one in schema[keyword]]
    return msgspec.structs.replace(param, default=redact(param.default, name), schema=schema)


def restored(
    conn: Connection, cipher: Cipher, user: User, params: Params, conf: Mapping[str, Any], like: Record | None
) -> dict[str, Any]:
    """Replace the masks in a conf with the secrets of the run `like`. A masked default is left out, and so applies."""
    if like:
        refuse_damaged_masks("conf", dict(conf), shown(like.conf))
    if not has_mask(conf):
        return dict(conf)
    before, before_shown = (whole(conn, cipher, like.conf), shown(like.conf)) if like else ({}, {})
    defaults = {name: param.default for name, param in shown_params(params).items()}
    untouched = {key for key in conf.keys() & defaults.keys() - before.keys() if conf[key] == defaults[key]}
    given = {key: value for key, value in conf.items() if not (key in untouched and has_mask(value))}
    for key in given.keys() - before.keys():
        refuse_masks(f"conf[{key!r}]", given[key], name_for_masking(params, key))
    result: dict[str, Any] = given | restore("conf", {k: given[k] for k in given if k in before}, before, before_shown)
    if like and result != given:
        _require_same_use(user, like, defaults | given, defaults | before_shown)
    return result


def _require_same_use(user: User, like: Record, conf: dict[str, Any], before: dict[str, Any]) -> None:
    """Refuse to use another user's secrets in a changed conf.

    With another host or URL beside it, a secret could be sent to whoever changed the conf.
    """
    is_own = (like.triggered_by or "").partition(":")[2] == user.username
    if not (conf == before or is_own or user.has(Right.READ_SECRETS)):
        raise ForbiddenError(
            f"The secrets in the conf of {like.run_id!r} are another user's, so they go only with that very conf. "
            f"Leave it as it was, or type your own in place of {MASK}."
        )

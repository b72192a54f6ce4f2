"""A run's conf: sealed when it holds a secret, masked for people, and whole for tasks."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from rayflow.model import envelopes
from rayflow.model.access import Right, User
from rayflow.model.dag import ParamSpec
from rayflow.model.errors import ForbiddenError
from rayflow.model.masking import MASK, Masker, Redactor, may_hold_secrets, redact
from rayflow.model.masking.restoring import has_mask, restore
from rayflow.model.params import name_for_masking
from rayflow.operations import data_keys
from rayflow.operations.cipher import Cipher
from rayflow.store.database import Connection
from rayflow.store.paging import Record

Params = Mapping[str, ParamSpec]


def to_stored(
    conn: Connection, cipher: Cipher | None, params: Params, conf: Mapping[str, Any], secrets: Iterable[str] = ()
) -> str:
    """`secrets` are those that its sender knows to be in it. A database that is thrown away needs no cipher."""
    text = msgspec.json.encode(conf).decode()
    if cipher is None:
        return text
    redactor = Redactor(Masker(secrets))
    masked = {key: redactor.value(value, name_for_masking(params, key)) for key, value in conf.items()}
    # What one name gives away may be under another too.
    masked = Redactor(Masker(redactor.found)).value(masked)
    shown_text = text if masked == conf else msgspec.json.encode(masked).decode()
    return data_keys.keyring(conn, cipher).enclose(text, shown_text, redactor.found)


def shown(stored: str) -> dict[str, Any]:
    """One that was stored before confs were sealed is masked only now."""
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
    """With secrets in place of the masks that a form was given: those of the run `like`, or of the params' defaults."""
    if not has_mask(conf):
        return dict(conf)
    before = whole(conn, cipher, like.conf) if like else {}
    before_shown = shown(like.conf) if like else {}
    defaults, defaults_shown = ({k: p.default for k, p in some.items()} for some in (params, shown_params(params)))
    given = {key: value for key, value in conf.items() if key in before or key not in defaults}
    result: dict[str, Any] = dict(conf) | restore("conf", given, before, before_shown)
    if like and any(result[key] != value for key, value in given.items()):
        _require_same_use(user, like, defaults_shown | dict(conf), defaults_shown | before_shown)
    for key in conf.keys() - given.keys():
        # Only as it was shown, or whoever triggers could send the author's secret elsewhere.
        is_untouched = conf[key] == defaults_shown[key]
        name = name_for_masking(params, key)
        result[key] = defaults[key] if is_untouched else restore(f"conf[{key!r}]", conf[key], name=name)
    return result


def _require_same_use(user: User, like: Record, conf: dict[str, Any], before: dict[str, Any]) -> None:
    """With another host or URL beside it, a secret could be sent to whoever changed the conf."""
    is_own = (like.triggered_by or "").partition(":")[2] == user.username
    if not (conf == before or is_own or user.has(Right.READ_SECRETS)):
        raise ForbiddenError(
            f"The secrets in the conf of {like.run_id!r} are another user's, so they go only with that very conf. "
            f"Leave it as it was, or type your own in place of {MASK}."
        )

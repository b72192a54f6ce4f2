"""An attempt's token. One is made for every dispatch, so it is a bare MAC where a person's is a JWT."""

import hmac
from typing import NamedTuple


class Holder(NamedTuple):
    id: int
    # Only a triggerer's token names one. An attempt has its run's.
    team: str | None


def attempt_token(signing_key: str, attempt_id: int) -> str:
    return f"{attempt_id}.{hmac.digest(signing_key.encode(), b'attempt %d' % attempt_id, 'sha256').hex()}"


def triggerer_token(signing_key: str, member_id: int, team: str | None) -> str:
    """Make the token with which a triggerer runs one team's triggers."""
    if team is None:
        return attempt_token(signing_key, member_id)
    return f"{member_id}.{signature(signing_key, f'triggerer {member_id} {team}')}.{team.encode().hex()}"


def signature(signing_key: str, statement: str) -> str:
    return hmac.digest(signing_key.encode(), statement.encode(), "sha256").hex()


def holder_of(signing_key: str, token: str) -> Holder | None:
    """The attempt or the triggerer that a genuine token was made for."""
    claimed, _, rest = token.partition(".")
    if not (token.isascii() and claimed.isdigit() and len(claimed) < 19):
        return None
    try:
        holder = Holder(int(claimed), bytes.fromhex(rest.partition(".")[2]).decode() or None)
    except ValueError:
        return None
    return holder if hmac.compare_digest(token, triggerer_token(signing_key, *holder)) else None

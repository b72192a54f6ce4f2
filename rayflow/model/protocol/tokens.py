"""An attempt's token. One is made for every dispatch, so it is a bare MAC where a person's is a JWT."""

import hmac


def attempt_token(signing_key: str, attempt_id: int) -> str:
    return f"{attempt_id}.{hmac.digest(signing_key.encode(), b'attempt %d' % attempt_id, 'sha256').hex()}"


def attempt_of(signing_key: str, token: str) -> int | None:
    """The attempt that a genuine token was made for."""
    claimed = token.partition(".")[0]
    if not (token.isascii() and claimed.isdigit() and len(claimed) < 19):
        return None
    return int(claimed) if hmac.compare_digest(token, attempt_token(signing_key, int(claimed))) else None

"""The code that `rayflow login` shows, and that its user types into a browser on any machine.

It is made from a secret that only the command has. So the server stores nothing until someone who has signed in
confirms a code, and whoever reads the code off the screen cannot fetch the token.
"""

import hashlib

from rayflow.model.errors import InvalidError

# Without the letters that look like digits.
ALPHABET = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
LENGTH, GROUP = 11, 4
_MISREAD = str.maketrans("OIL", "011", "- ")


def code_for(secret: str) -> str:
    return _written(_letters(secret, LENGTH))


def checked_code(typed: str) -> str:
    """Return a code as `code_for` writes it. Its last letter tells most slips, which the server could not know of."""
    letters = typed.upper().translate(_MISREAD)
    code = _written(letters[:LENGTH])
    if len(letters) != LENGTH + 1 or code.replace("-", "") != letters:
        raise InvalidError("That is not a code from rayflow login. Check it, and type it again.")
    return code


def _written(letters: str) -> str:
    whole = letters + _letters(letters, 1)
    return "-".join(whole[start : start + GROUP] for start in range(0, len(whole), GROUP))


def _letters(text: str, count: int) -> str:
    digest = hashlib.sha256(text.encode(errors="replace")).digest()
    return "".join(ALPHABET[byte % len(ALPHABET)] for byte in digest[:count])

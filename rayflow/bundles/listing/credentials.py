"""The files of a project that are never shipped with it, whatever its ignore files say."""

import re
from pathlib import Path

_NAMES = re.compile(
    r"""
    \.env(?![\w.-]*\.(?:example|sample|template)$)(?:[._-].*)? | .*\.env | \.envrc | \.flaskenv
    | \.git-credentials | [._]netrc | \.npmrc | \.pgpass | \.pypirc | \.s3cfg | \.boto | \.secrets?(?:\..*)?
    | id_(?:rsa|dsa|ecdsa|ed25519)(?:_sk)? | .*\.(?:jks|key|keystore|keytab|p12|pem|pfx|ppk)
    | (?:client_secret.*|credentials|kaggle|service[-_]?account.*)\.json | secrets\.(?:json|toml|ya?ml) | kubeconfig
    | airflow\.cfg(?:\.bak)?
    | \.(?:aws|azure|gnupg|kube|rayflow|secrets|ssh)/
    """,
    re.VERBOSE | re.IGNORECASE,
)
# As PEM has it, by itself or within JSON or YAML.
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----")
LARGEST_KEY_FILE = 64 * 1024
# These may well mention one.
CODE_AND_DOCS = (".py", ".ipynb", ".md", ".rst", ".sh")


def is_named_like_credentials(name: str) -> bool:
    """Return whether a name is that of a credentials file. A folder's name ends in a slash."""
    return _NAMES.fullmatch(name) is not None and not name.endswith(".py")


def holds_a_key(name: str, content: bytes) -> bool:
    return len(content) <= LARGEST_KEY_FILE and not name.endswith(CODE_AND_DOCS) and bool(_PRIVATE_KEY.search(content))


def is_credentials(name: str, file: Path) -> bool:
    """Return whether a file holds credentials, by its name or its content. `name` is its path in what is shipped."""
    *folders, last = name.split("/")
    if any(map(is_named_like_credentials, (last, file.name, *(f"{folder}/" for folder in folders)))):
        return True
    return file.stat().st_size <= LARGEST_KEY_FILE and holds_a_key(name, file.read_bytes())

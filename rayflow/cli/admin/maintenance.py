"""Commands that move the database and change keys."""

from typing import Annotated

from typer import Argument

from rayflow.settings import settings


def copy(
    url: Annotated[str, Argument(metavar="URL", help="An empty database, such as postgresql://user@host/name.")],
) -> None:
    """Copy everything into another database. Stop Rayflow first."""
    from rayflow.operations.maintenance.installation import copy_database

    counts = copy_database(settings(), url)
    print(f"Copied {sum(counts.values()):,} rows. Now set [database] sql_alchemy_conn to it.")


def rotate_fernet_key() -> None:
    """Encrypt every secret with a new key: the first of [core] fernet_key, or else a generated one."""
    from rayflow.operations.maintenance import installation

    print(f"Encrypted {installation.rotate_fernet_key(settings()):,} secrets again")


def rotate_signing_key() -> None:
    """Make every token that has been issued invalid. Stop Rayflow first."""
    from rayflow.operations.maintenance import installation

    installation.rotate_signing_key(settings())

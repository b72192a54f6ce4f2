"""`ObjectStoragePath`: a `pathlib` path in any store that fsspec reaches, with credentials from a connection."""

import copyreg
import os
from typing import Any, Self
from urllib.parse import urlsplit

from upath import UPath
from upath.extensions import ProxyUPath

from rayflow.sdk.exceptions import AirflowNotFoundException
from rayflow.sdk.secrets.connections import Connection

# In any other URL, what stands before the @ is a real user or a container.
NAMING_A_CONNECTION = ("s3", "s3a", "gs", "gcs", "abfs", "az", "adl", "file", "memory")
REACHING_THE_STORE = """
    open stat lstat exists is_dir is_file iterdir glob rglob walk mkdir touch unlink rmdir rename replace samefile
    read_bytes read_text write_bytes write_text copy copy_into move move_into __open_reader__ __open_writer__
"""


def storage_options(protocol: str, connection: Connection) -> dict[str, Any]:
    """Return a connection's fields, under the names that the file system for the protocol takes."""
    extra, login, password = connection.extra_dejson, connection.login, connection.password
    if protocol in ("s3", "s3a"):
        options = {
            "key": login or extra.get("aws_access_key_id"),
            "secret": password or extra.get("aws_secret_access_key"),
            "token": extra.get("aws_session_token"),
            "endpoint_url": extra.get("endpoint_url"),
            "client_kwargs": extra.get("region_name") and {"region_name": extra["region_name"]},
        }
    elif protocol in ("gs", "gcs"):
        options = {"project": extra.get("project"), "token": extra.get("key_path") or extra.get("keyfile_dict")}
    elif protocol in ("abfs", "az"):
        options = {"account_name": login, "account_key": password, "connection_string": extra.get("connection_string")}
    else:
        options = {"host": connection.host, "port": connection.port, "username": login, "password": password}
    return {name: value for name, value in options.items() if value} | dict(extra.get("storage_options", {}))


def connection_options(protocol: str, conn_id: str) -> dict[str, Any]:
    try:
        return storage_options(protocol, Connection.get(conn_id))
    except AirflowNotFoundException:
        # As with Airflow's hooks, a default connection that nobody made means the machine's own credentials.
        if not conn_id.endswith("_default"):
            raise
        return {}


class ObjectStoragePath(ProxyUPath):
    """A path in an object store.

    The connection is looked up only when the store is reached, and a path passed to another task names it only.
    """

    conn_id: str | None
    _options: dict[str, Any]

    def __init__(self, *args: Any, protocol: str | None = None, conn_id: str | None = None, **options: Any) -> None:
        first, *rest = args or ["."]
        if isinstance(first, ObjectStoragePath):
            conn_id, options = conn_id or first.conn_id, first._options | options
        url = urlsplit(first := str(first))
        if url.scheme in NAMING_A_CONNECTION and url.username:
            conn_id, first = conn_id or url.username, first.replace(f"{url.netloc.rpartition('@')[0]}@", "", 1)
        super().__init__(first, *map(str, rest), protocol=protocol, **options)
        self.conn_id, self._options, self._is_connected = conn_id, options, conn_id is None
        self._pid = os.getpid()

    def _from_upath(self, upath: Any, /) -> Self:  # type: ignore[override]
        if isinstance(upath, type(self)):
            return upath
        derived = object.__new__(type(self))
        derived.__wrapped__ = upath
        vars(derived).update(vars(self))
        return derived

    def _connect(self) -> None:
        if self.conn_id and not self._is_connected:
            options = connection_options(self.protocol, self.conn_id) | self._options
        elif self._pid != os.getpid():  # A file system does not work in a forked child.
            options = dict(self.__wrapped__.storage_options)
        else:
            return
        self.__wrapped__, self._is_connected, self._pid = UPath(str(self), **options), True, os.getpid()

    @property
    def fs(self) -> Any:
        self._connect()
        return super().fs

    @property
    def bucket(self) -> str:
        return urlsplit(str(self)).netloc

    container = bucket

    @property
    def key(self) -> str:
        return self.path.removeprefix(self.bucket).lstrip("/")

    def size(self) -> int:
        return int(self.fs.size(self.path))

    def checksum(self) -> int:
        return int(self.fs.checksum(self.path))

    def sign(self, expiration: int = 100, **kwargs: Any) -> str:
        return str(self.fs.sign(self.path, expiration=expiration, **kwargs))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ObjectStoragePath) and (str(self), self.conn_id) == (str(other), other.conn_id)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(str(self))

    def __repr__(self) -> str:
        return f"ObjectStoragePath({str(self)!r}{f', conn_id={self.conn_id!r}' if self.conn_id else ''})"

    def __reduce__(self) -> Any:
        # By a class and not a partial, which YAML cannot write.
        return copyreg.__newobj__, (type(self),), (str(self), self.conn_id, self._options)  # type: ignore[attr-defined]

    def __setstate__(self, state: tuple[str, str | None, dict[str, Any]]) -> None:
        url, conn_id, options = state
        ObjectStoragePath.__init__(self, url, conn_id=conn_id, **options)


def _connecting(name: str) -> Any:
    def method(self: ObjectStoragePath, *args: Any, **kwargs: Any) -> Any:
        others = [argument for argument in args if isinstance(argument, ObjectStoragePath)]
        for path in (self, *others):
            path._connect()
        unwrapped = (one.__wrapped__ if isinstance(one, ObjectStoragePath) else one for one in args)
        result = getattr(ProxyUPath, name)(self, *unwrapped, **kwargs)
        # A copy lies in its target's store.
        return others[0]._from_upath(result.__wrapped__) if others and isinstance(result, ProxyUPath) else result

    return method


for _name in REACHING_THE_STORE.split():
    setattr(ObjectStoragePath, _name, _connecting(_name))

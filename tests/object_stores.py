"""Emulators of S3, GCS and Azure on loopback, each behind a faulty proxy and with a bucket named rayflow."""

import base64
import contextlib
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.deployment import eventually, free_port
from tests.extras import needs
from tests.faulty_proxy import FaultyProxy
from tests.s3 import S3Server

AZURE_KEY = base64.b64encode(b"a key for tests").decode()
# npm puts it in the second place, if it is given the virtual environment as its prefix.
AZURITE = shutil.which("azurite-blob") or shutil.which("azurite-blob", path=Path(sys.prefix, "node_modules/.bin"))
_NEEDS_AZURITE = pytest.mark.skipif(not (AZURITE or os.environ.get("CI")), reason="Azurite is not installed")
EMULATED = [
    pytest.param("s3", marks=[pytest.mark.slow, needs("moto", "s3fs")]),
    pytest.param("gs", marks=[pytest.mark.slow, needs("gcp_storage_emulator", "gcsfs")]),
    pytest.param("abfs", marks=[pytest.mark.slow, needs("adlfs"), _NEEDS_AZURITE]),
]


class Emulated(NamedTuple):
    url: str
    proxy: FaultyProxy
    # It has credentials, so that no client asks a cloud for some.
    environ: dict[str, str]


@contextlib.contextmanager
def emulated(protocol, folder):
    with {"s3": _s3, "gs": _gcs, "abfs": _azure}[protocol](folder) as (proxy, environ):
        yield Emulated(f"{protocol}://rayflow", proxy, environ)


@contextlib.contextmanager
def _s3(folder):
    with S3Server(folder) as s3, FaultyProxy(s3.port) as proxy:
        yield proxy, s3.environ | {"AWS_ENDPOINT_URL": proxy.url}


@contextlib.contextmanager
def _gcs(folder):
    command = [
        sys.executable,
        "-m",
        "gcp_storage_emulator",
        "start",
        "--host=127.0.0.1",
        f"--port={(port := free_port())}",
    ]
    with _serving([*command, "--in-memory", "--default-bucket=rayflow"], port, folder) as proxy:
        yield proxy, {"STORAGE_EMULATOR_HOST": proxy.url, "FSSPEC_GS_TOKEN": "anon"}


@contextlib.contextmanager
def _azure(folder):
    from azure.storage.blob import BlobServiceClient

    command = [AZURITE, "--blobHost", "127.0.0.1", "--blobPort", str(port := free_port())]
    options = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    with _serving([*command, *options], port, folder, AZURITE_ACCOUNTS=f"tests:{AZURE_KEY}") as proxy:
        account = f"AccountName=tests;AccountKey={AZURE_KEY};BlobEndpoint={proxy.url}/tests"
        with BlobServiceClient.from_connection_string(account) as client:
            client.create_container("rayflow")
        yield proxy, {"AZURE_STORAGE_CONNECTION_STRING": account}


@contextlib.contextmanager
def _serving(command, port, folder, **environ):
    def is_listening():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with (log := folder / "emulator.log").open("wb") as output:
        process = subprocess.Popen(command, cwd=folder, env=os.environ | environ, stdout=output, stderr=output)
    try:
        eventually(is_listening)
        with FaultyProxy(port) as proxy:
            yield proxy
    finally:
        process.kill()
        process.wait()

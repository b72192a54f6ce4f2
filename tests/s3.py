"""An S3 on loopback, served by moto, with a bucket named rayflow."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import httpx

from tests.deployment import eventually, free_port


class S3Server:
    """Its address is known before it starts, since a Ray node takes its environment as it starts."""

    def __init__(self, folder):
        self.port, self._log = free_port(), folder / "moto.log"
        self.url = f"http://127.0.0.1:{self.port}"
        self.environ = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def __enter__(self):
        command = [Path(sys.executable).with_name("moto_server"), "-H", "127.0.0.1", "-p", str(self.port)]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            eventually(self._make_bucket)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def put(self, key, data):
        """Public, or moto would want a signature to write over it."""
        headers = {"x-amz-acl": "public-read-write"}
        httpx.put(f"{self.url}/rayflow/{key}", content=data, headers=headers, trust_env=False).raise_for_status()

    def keys(self, prefix):
        listing = httpx.get(f"{self.url}/rayflow", params={"prefix": prefix}, trust_env=False).text
        return re.findall("<Key>(.*?)</Key>", listing)

    def requests(self, method, prefix):
        """The keys of the requests so far."""
        return re.findall(rf"{method} /rayflow/({re.escape(prefix)}[^ ?]*)", self._log.read_text())

    def _make_bucket(self):
        with contextlib.suppress(httpx.TransportError):
            return httpx.put(f"{self.url}/rayflow", trust_env=False).is_success

"""Starting the fork server, and asking it for a child for each parse."""

import os
import socket
import subprocess
import sys
from collections.abc import Sequence

from rayflow.settings import without_credentials


class Launcher:
    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._forkserver = subprocess.Popen(
                [sys.executable, "-P", "-m", "rayflow.processor.parsing.forkserver", str(theirs.fileno())],
                # A fixed seed keeps the order of sets, and so each DAG's digest, the same from one start to the next.
                env={"PYTHONHASHSEED": "0"} | without_credentials(os.environ),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                # It has to outlive a signal to the processor's group, to end the children.
                start_new_session=True,
            )

    def launch(self, descriptors: Sequence[int]) -> None:
        try:
            socket.send_fds(self._requests, [b"."], descriptors)
        except ConnectionError:  # The fork server was killed.
            self.close()
            self._start()
            socket.send_fds(self._requests, [b"."], descriptors)

    def close(self) -> None:
        self._requests.close()
        self._forkserver.wait()

import socketserver
import ssl
import threading

import pytest

from rayflow.client.execution_api import ExecutionApi
from rayflow.model.errors import RayflowError


class HangsUp(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.recv(2**16)


def test_a_handshake_that_breaks_off_is_an_outage_whatever_the_task_is_handling(own_home):
    with socketserver.TCPServer(("127.0.0.1", 0), HangsUp) as server:
        threading.Thread(target=server.handle_request).start()
        api = ExecutionApi(f"https://127.0.0.1:{server.server_address[1]}", outage_seconds=0)
        with pytest.raises(RayflowError, match="was down"):
            try:
                raise ssl.SSLCertVerificationError("Of another server")
            except ssl.SSLError:
                api.get_variable("any")

"""An HTTP proxy on loopback, which counts requests and spoils those that it is told to."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

# Besides a status, a fault can be one of these. The store carries out a request whose reply is dropped or cut.
DROPPED, CUT = "dropped", "cut"


class Exchange(NamedTuple):
    method: str
    path: str
    sent: int
    received: int


class FaultyProxy(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target_port, self.url = target_port, f"http://127.0.0.1:{self.server_port}"
        self.exchanges, self.faults, self.lock = [], iter(()), threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def spoil(self, faults=()):
        """Give the next requests these faults, in which None lets one pass, and count anew."""
        self.exchanges, self.faults = [], iter(faults)

    def handle_error(self, *_):
        """Clients hang up on requests that they no longer need."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with proxy.lock:
            fault, exchanges = next(proxy.faults, None), proxy.exchanges
        if isinstance(fault, int):
            status, headers, reply = fault, [("Content-Length", "5")], b"Oops!"
        else:
            status, headers, reply = self._forward(body)
        exchanges.append(Exchange(self.command, self.path, len(body), len(reply)))
        self.close_connection = fault in (DROPPED, CUT)
        if fault == DROPPED:
            return
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() != "connection":
                self.send_header(name, value.replace(f":{proxy.target_port}/", f":{proxy.server_port}/"))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply[: len(reply) // 2] if fault == CUT else reply)

    def _forward(self, body):
        # GCS takes the chunks of an upload by POST too, as gcsfs sends them, and its emulator only by PUT.
        method = "PUT" if self.command == "POST" and "upload_id=" in self.path else self.command
        store = http.client.HTTPConnection("127.0.0.1", self.server.target_port)
        try:
            store.request(method, self.path, body, {k: v for k, v in self.headers.items() if k.lower() != "expect"})
            response = store.getresponse()
            headers, reply = response.getheaders(), response.read()
        finally:
            store.close()
        if response.chunked:
            headers = [one for one in headers if one[0].lower() != "transfer-encoding"]
            headers.append(("Content-Length", str(len(reply))))
        return response.status, headers, reply

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def log_message(self, *_):
        pass

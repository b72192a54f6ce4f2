"""Uvicorn's fast HTTP protocol, with a bound on the URL and headers, which it would keep at any length before login."""

from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

LONGEST_HEAD_KIB = 64
TOO_LONG = f"The request's URL and headers are longer than {LONGEST_HEAD_KIB} KiB."


class BoundedProtocol(HttpToolsProtocol):
    # The bytes that have come since the parser last passed something on. Trailers count too.
    _held = 0

    def data_received(self, data: Any) -> None:  # Its type differs between releases of Uvicorn.
        self._held += len(data)
        super().data_received(data)
        if self._holds_too_much and not self.transport.is_closing():
            self.send_400_response(TOO_LONG)

    def on_headers_complete(self) -> None:
        self._held = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        if self._holds_too_much:
            raise ValueError(TOO_LONG)  # Uvicorn then sends a 400.
        self._held = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._held = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._held = 0
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        super().send_400_response(TOO_LONG if self._holds_too_much else msg)

    @property
    def _holds_too_much(self) -> bool:
        return self._held > LONGEST_HEAD_KIB << 10

"""A stand-in on loopback for the metadata service of one cloud, written from that cloud's documentation."""

import json
import threading
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

TOKEN, MACHINE = "a-session-token", "workers_3"


class MetadataService:
    """`notice` is the cloud's own word for what is to happen, or None."""

    def __init__(self, cloud):
        self.cloud, self.notice, self.machines, self.requests = cloud, None, [MACHINE], []
        self.ends_at = datetime.now(UTC).replace(microsecond=0) + timedelta(minutes=20)
        service = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                service.requests.append(self.path)
                status, body = getattr(service, f"_as_{service.cloud}")(self.command, urlsplit(self.path), self.headers)
                self.send_response(status)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body.encode())

            do_GET = do_PUT = answer

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def _as_aws(self, method, url, headers):
        if (method, url.path) == ("PUT", "/latest/api/token"):
            return (200, TOKEN) if headers["X-aws-ec2-metadata-token-ttl-seconds"] else (400, "")
        if headers["X-aws-ec2-metadata-token"] != TOKEN:
            return 401, ""
        if url.path == "/latest/meta-data/spot/instance-action" and self.notice:
            return 200, json.dumps({"action": self.notice, "time": f"{self.ends_at:%Y-%m-%dT%H:%M:%SZ}"})
        return 404, "<html>Not Found</html>"

    def _as_gcp(self, method, url, headers):
        if headers["Metadata-Flavor"] != "Google":
            return 403, ""
        values = {
            "/computeMetadata/v1/instance/preempted": "TRUE" if self.notice == "preempted" else "FALSE",
            "/computeMetadata/v1/instance/maintenance-event": self.notice or "NONE",
        }
        return (200, values[url.path]) if url.path in values else (404, "")

    def _as_azure(self, method, url, headers):
        query = parse_qs(url.query)
        if headers["Metadata"] != "true" or "api-version" not in query:
            return 400, ""
        if url.path == "/metadata/instance/compute/name" and query.get("format") == ["text"]:
            return 200, MACHINE
        if url.path != "/metadata/scheduledevents":
            return 404, ""
        event = {
            "EventType": self.notice,
            "Resources": self.machines,
            "EventStatus": "Scheduled",
            "NotBefore": format_datetime(self.ends_at, usegmt=True),
        }
        return 200, json.dumps({"DocumentIncarnation": 1, "Events": [event] if self.notice else []})

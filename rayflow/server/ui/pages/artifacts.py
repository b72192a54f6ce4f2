"""Users' HTML and Plotly figures, as documents in a sandbox."""

from collections.abc import Iterator

from fastapi import APIRouter, Response

from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.errors import InvalidError
from rayflow.operations.experiments import artifacts
from rayflow.operations.lookups import InstanceName
from rayflow.server.inputs import MapIndex, Number
from rayflow.server.services import ServicesDep
from rayflow.server.transport.streaming import streamed
from rayflow.server.ui import rendering
from rayflow.storage.files import Storage

router = APIRouter()

# In a header, so that it holds when the address is opened by itself. Without `allow-same-origin` the document has an
# origin of its own, and so no cookies, no storage and no way into the page around it. It can fetch nothing.
HEADERS = rendering.HEADERS | {
    "Content-Security-Policy": (
        "sandbox allow-scripts; default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; "
        "style-src 'unsafe-inline'; img-src data: blob:; font-src data:; media-src data: blob:; "
        "form-action 'none'; base-uri 'none'; frame-ancestors 'self'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-DNS-Prefetch-Control": "off",
}


@router.get("/dags/{dag_id}/runs/{run_id}/tasks/{task_id}/artifact")
def artifact_document(
    services: ServicesDep,
    dag_id: str,
    run_id: str,
    task_id: str,
    name: str,
    map_index: MapIndex = UNMAPPED,
    try_number: Number | None = None,
) -> Response:
    with services.database.read() as conn:
        found = artifacts.find(conn, InstanceName(dag_id, run_id, task_id, map_index), name, try_number)
    if found.stored.kind not in ("html", "plotly"):
        raise InvalidError(f"The artifact {name!r} is neither HTML nor a Plotly figure")
    document = artifacts.contents if found.stored.kind == "html" else _figure
    return streamed(document(services.storage, found), "text/html", HEADERS)


def _figure(storage: Storage, found: artifacts.Found) -> Iterator[bytes]:
    yield b'<!doctype html><body style="margin: 0"><div id="figure" style="height: 100vh"></div><script>'
    yield from artifacts.script(storage, found)
    yield b"</script><script>const figure = "
    # In JSON this character occurs only within strings, where it could end the script.
    yield from (piece.replace(b"<", rb"\u003c") for piece in artifacts.contents(storage, found))
    yield b'; Plotly.newPlot("figure", {...figure, config: {responsive: true, displaylogo: false}})</script>'

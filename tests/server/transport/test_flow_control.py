"""No client can take the whole server."""

import asyncio
import json
import socket
from contextlib import ExitStack

import httpx
import pytest
from sqlalchemy import text
from starlette.exceptions import HTTPException

from rayflow.client.rest import Client
from rayflow.server.transport import flow_control
from rayflow.server.transport.flow_control import FlowControl, FlowKey
from rayflow.store.db.database import Database
from rayflow.store.db.dialects import is_timeout
from tests.server.history import add_try


async def ask(queue, client, route, subject="", count=1, *, is_bulky=False, is_read=False):
    tickets = [queue.open(FlowKey(client, route, subject), is_read=is_read) for _ in range(count)]
    for ticket in tickets:
        ticket.is_bulky, ticket.task = is_bulky, asyncio.create_task(queue.acquire(ticket))
    await asyncio.sleep(0)
    return tickets


def working(tickets):
    return [ticket for ticket in tickets if ticket.began is not None]


def test_backlogs_get_few_places_and_hold_up_no_other_request():
    async def check():
        queue = FlowControl()
        flood = [ticket for dag in range(200) for ticket in await ask(queue, "ann", "list", str(dag))]
        assert len(working(flood)) == 3
        assert working(await ask(queue, "ann", "trigger"))
        assert len(working(await ask(queue, "bob", "list", count=200))) == 3
        assert working(await ask(queue, "cat", "list"))

    asyncio.run(check())


def test_a_free_place_goes_to_the_flow_that_has_had_least_time():
    async def check():
        queue = FlowControl()
        flood = await ask(queue, "ann", "trigger", "slow", count=200)
        (other,) = await ask(queue, "ann", "trigger", "canary")
        queue.close(flood[1])
        assert working([other, *flood[3:]]) == [other]

    asyncio.run(check())


def test_one_large_body_works_at_a_time():
    async def check():
        queue = FlowControl()
        first, second = [(await ask(queue, name, "post", is_bulky=True))[0] for name in ("ann", "bob")]
        assert working([first, second]) == [first]
        queue.close(first)
        assert working([second])

    asyncio.run(check())


def test_reads_go_one_at_a_time_until_their_replies_are_known_to_be_small():
    async def check():
        queue = FlowControl()
        first, *rest = await ask(queue, "ann", "list", count=9, is_read=True)
        assert not working(rest)
        first.flow.had_small_reply = True
        queue.close(first)
        assert len(working(rest)) == 3

    asyncio.run(check())


def test_a_request_that_gives_up_leaves_its_place_to_the_next():
    async def check():
        queue = FlowControl()
        tickets = await ask(queue, "ann", "list", count=3)
        with pytest.raises(HTTPException, match=r"429.*behind others"):
            await queue.acquire(queue.open(FlowKey("ann", "list", "")), timeout=0)
        later = await ask(queue, "ann", "list")
        queue.close(tickets[1])
        assert working(later)

    asyncio.run(check())


def test_open_requests_have_a_bound_that_spares_other_flows():
    queue, key = FlowControl(), FlowKey("ann", "wait", "slow")
    tickets = [queue.open(key) for _ in range(flow_control.MOST_OPEN_IN_A_FLOW)]
    with pytest.raises(HTTPException, match="429"):
        queue.open(key)
    queue.open(key._replace(subject="canary"))
    queue.close(tickets[0])
    queue.open(key)


def test_client_sends_again_what_a_busy_server_refused():
    replies = [httpx.Response(200, json=7), *[httpx.Response(429, headers={"Retry-After": "0"})] * 2]
    client = Client("http://rayflow", transport=httpx.MockTransport(lambda _: replies.pop()))
    assert client.request(int, "POST", "/anything", {}) == 7


def test_a_read_past_its_limit_is_ended(postgres):
    database = Database(postgres.new_database())
    database.limit_reads(0.01)
    with pytest.raises(Exception, match="statement timeout") as caught, database.read() as conn:
        conn.execute(text("SELECT pg_sleep(5)"))
    assert is_timeout(caught.value)
    database.close()


@pytest.mark.slow
@pytest.mark.parametrize("site", ["sqlite"], indirect=True)
def test_replies_that_nobody_reads_are_refused_past_a_bound(site):
    site.add_dag("unread")
    add_try(site, run := site.trigger("unread"), "only", "success", values={"big": json.dumps("x" * 15_000_000)})
    url, path = httpx.URL(site.url), f"/api/v2{run.path}/taskInstances/only/xcomEntries/big"
    request = f"GET {path} HTTP/1.1\r\nHost: rayflow\r\nAuthorization: {site.http.headers['Authorization']}\r\n\r\n"
    statuses = []
    with ExitStack() as stack:
        for _ in range(3):
            reader = stack.enter_context(socket.create_connection((url.host, url.port)))
            reader.sendall(request.encode())
            statuses.append(reader.recv(12)[-3:])
        assert statuses == [b"200", b"200", b"429"]
        assert run.get()["state"] == "queued"
    assert len(run.value("only", "big")) == 15_000_000


@pytest.mark.parametrize(
    ("start", "piece"),
    [
        pytest.param(b"GET /", b"x", id="url"),
        pytest.param(b"GET / HTTP/1.1\r\nCookie: ", b"x", id="one header"),
        pytest.param(b"GET / HTTP/1.1\r\n", b"a: long\r\n", id="many headers"),
        pytest.param(
            b"POST /auth/token HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n0\r\na: ", b"x", id="trailer"
        ),
    ],
)
@pytest.mark.parametrize("site", ["sqlite"], indirect=True)
def test_a_url_or_headers_without_end_are_cut_off(site, start, piece):
    url = httpx.URL(site.url)
    with socket.create_connection((url.host, url.port)) as sender, pytest.raises(ConnectionError):
        # Far more than the kernel's buffers hold.
        sender.sendall(start + piece * ((48 << 20) // len(piece)))
    assert site.http.get("/version", headers={"Cookie": "a=" + "x" * 60_000}).is_success
    refused = site.http.get("/version", headers={"Cookie": "a=" + "x" * 66_000})
    assert (refused.status_code, refused.text) == (400, "The request's URL and headers are longer than 64 KiB.")

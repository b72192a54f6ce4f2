"""What users write is evaluated under limits."""

import json

import pytest
from starlette.exceptions import HTTPException

from rayflow.model.errors import InvalidError
from rayflow.operations.checks import sandbox
from rayflow.operations.checks.params import check_param
from rayflow.server.transport.bodies import MOST_VALUES, check_json
from rayflow.server.ui import markup
from rayflow.timetables.trigger import MultipleCronTriggerTimetable

DOUBLING = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": {"type": "null"}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"patternProperties": {"^(a+)+$": {}}}, {"a" * 48 + "!": 1}),
        ({"uniqueItems": True}, [{"n": n} for n in range(20_000)]),
        ({"$defs": DOUBLING, "$ref": "#/$defs/d0"}, 1),
    ],
    ids=["patternProperties", "uniqueItems", "anyOf"],
)
def test_other_keywords_cannot_take_longer(schema, value):
    with pytest.raises(InvalidError, match="more than the limit"):
        check_param("p", schema, value)


def test_memory_has_a_limit_too():
    with pytest.raises(InvalidError, match="Filling takes more than the limit"):
        sandbox.call("Filling", 60, bytearray, sandbox.MEMORY_BYTES)


def test_a_body_of_many_tiny_values_is_refused_and_a_text_of_commas_is_not():
    with pytest.raises(HTTPException, match="413"):
        check_json(b"[%s]" % b",".join([b"[]"] * MOST_VALUES))
    check_json(json.dumps(['\\",[' * (MOST_VALUES // 2 + 1), "\\", "," * MOST_VALUES]).encode())


def test_a_schedule_cannot_be_of_any_size():
    with pytest.raises(InvalidError, match="at most 1,000 characters"):
        MultipleCronTriggerTimetable(",".join(["1-59"] * 20_000) + " * * * *", timezone="UTC")
    with pytest.raises(InvalidError, match="at most 100 cron"):
        MultipleCronTriggerTimetable(*["0 0 * * *"] * 101, timezone="UTC")


def test_markdown_that_would_be_huge_is_shown_as_plain_text():
    link = f"[a]: https://example.com/{'x' * 1000}\n\n"
    assert markup.markdown(link + "<b>[a] " * 200).count("<a href") == 200
    shown = markup.markdown(link + "<b>[a] " * 2500)
    assert (shown.count("<a href"), shown.count("&lt;b&gt;[a]")) == (0, 2500)

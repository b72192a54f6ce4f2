import json
import sys

import pytest

from rayflow.model.api.usage import Series
from rayflow.model.value_tags import TAG
from rayflow.server.ui import formats
from rayflow.server.ui.charts import Axis, Plot
from rayflow.server.ui.fields import field_for


@pytest.mark.parametrize("value", [3e-5, -3e-5, 7, sys.float_info.max, -sys.float_info.max])
def test_constant_is_plotted_off_zero(value):
    axis = Axis([value])
    assert axis.place(value) != axis.place(0)


def test_sweep_draws_every_index_and_names_its_extremes():
    whole, *ends = Plot([Series("score", index, None, None, 1, [0], [float(index)]) for index in range(500)]).curves
    assert (whole.path.count("M"), [end.map_index for end in ends]) == (500, [0, 499])


def test_keys_that_are_not_text_show_without_their_wrapper():
    assert json.loads(formats.stored_value(json.dumps({TAG: "dict", "value": [[1, "a"]]}))) == {"1": "a"}


def test_lists_nest_and_docstrings_lose_their_indent():
    assert formats.markdown("- a\n  - b").count("<ul>") == formats.docs("- a\n  - b").count("<ul>") == 2
    assert formats.docs("Summary.\n\n    More.\n    ").count("<p>") == 2


def test_value_that_left_the_enum_stays_chosen():
    field = field_for("colour", {"enum": ["red", "blue"]}, None, "green", has_value=True)
    assert [name for _, name, is_chosen in field.options if is_chosen] == ["green"]

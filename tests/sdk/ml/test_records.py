"""What a task records, asked or not: params, metrics and artifacts."""

import io
import json
from dataclasses import dataclass, field

import numpy
import pytest

from rayflow import log_artifact, log_metrics, log_params
from rayflow.model.masking import Masker
from rayflow.sdk.ml.artifact_formats import encoded
from tests.extras import needs


@dataclass
class Guess:
    label: str
    note: str = field(repr=False)


def recorded(bundle, body, **run):
    outcomes = bundle.run(body, **run).outcomes
    assert {outcome.error for outcome in outcomes.values()} == {None}
    return bundle.runtime.records.params


def test_plain_arguments_are_recorded_by_name_however_they_are_given(bundle):
    body = """
        import dataclasses, enum, numpy, pathlib

        @dataclasses.dataclass
        class Config:
            width: int
            optimizer: dict
            hidden: str = dataclasses.field(default="private", repr=False)

        @task
        def size():
            return numpy.int64(32)

        @task
        def fit(data, batch, config, lr, ds, ti, seed=7, checkpoint=None, *, layers=(8, 4), day="{{ ds }}", **more):
            pass

        config = Config(3, {"name": "adam", "betas": [0.9, 0.99], "state": numpy.ones(2)})
        fit(
            numpy.ones(3), size(), config, 0.1, ds="given", day="{{ ds }}", rows=list(range(100)), decay=float("nan"),
            vocabulary=dict.fromkeys(map(str, range(400)), 1), colour=enum.Enum("Colour", "RED").RED,
            place=pathlib.Path("configs/a.yaml"), source=File("s3://lake/a"), kind=float, nothing=None,
        )
    """
    assert recorded(bundle, body) == {
        "batch": 32,
        "lr": 0.1,
        "ds": "given",
        "seed": 7,
        "layers": [8, 4],
        "day": "2024-02-28",
        "decay": "nan",
        "config.width": 3,
        "config.optimizer.name": "adam",
        "config.optimizer.betas": [0.9, 0.99],
        "colour": "RED",
        "place": "configs/a.yaml",
        "source": "s3://lake/a",
        "kind": "float",
        "nothing": None,
    }


def test_the_arguments_of_an_operator_of_ones_own_are_recorded_and_its_options_are_not(bundle):
    body = """
        class Fit(BaseOperator):
            def __init__(self, lr, depth, **options):
                super().__init__(**options)
                self.lr, self.depth = lr, depth

            def execute(self, context):
                pass

        Fit.partial(task_id="fit", depth=2, retries=3).expand(lr=[0.5])
        BashOperator(task_id="shell", bash_command="true")
    """
    assert recorded(bundle, body) == {"lr": 0.5, "depth": 2}


def test_secrets_are_masked_in_params_by_name_by_shape_and_by_having_been_seen(bundle):
    body = """
        @task
        def fit(password, config, max_tokens=5):
            mask_secret("swordfish-123")
            log_params({"note": "it is swordfish-123", "credentials": {"user": "ann"}, "long": "x" * 5000})

        fit("hunter22", {"url": "postgres://ann:hunter33@db/x", "api_key": 123456})
    """
    assert recorded(bundle, body) == {
        "password": "***",
        "config.url": "postgres://ann:***@db/x",
        "config.api_key": "***",
        "max_tokens": 5,
        "note": "it is ***",
        "credentials": "***",
        "long": "x" * 1000 + "…",
    }


def test_logged_params_replace_arguments_and_anything_can_be_one(bundle):
    body = """
        import argparse, numpy

        @task
        def fit(lr):
            log_params(argparse.Namespace(lr=numpy.float32(0.5), shape=numpy.arange(2), model=slice(1), empty={}))

        fit(1)
    """
    assert recorded(bundle, body) == {"lr": 0.5, "shape": [0, 1], "model": "slice(None, 1, None)", "empty": "{}"}


@pytest.mark.parametrize(
    "call, message",
    [
        ("log_params({str(n): n for n in range(1001)})", "A task can have 1,000 params"),
        ("log_params([1])", "log_params takes a dict"),
        ("log_params({'': 1})", "A param's name must be printable"),
        ("log_metrics({'loss': [1, 2]})", "The metric 'loss' must be one number"),
        ("log_metrics({'loss': 1}, step=0.5)", "must be a whole number"),
        ("log_artifact('a', object())", "The artifact 'a': a object is not an image"),
        ("log_artifact('a', 'missing.png')", "missing.png"),
        ("log_artifact('a', 'x ' * 2**25, kind='html')", "the limit is 32 MiB"),
        ("log_artifact('a', [{'x': 1}], kind='image')", "is of the kind 'table'"),
        ("(mask_secret('swordfish'), log_artifact('a', b'..swordfish'))", "it holds a secret"),
    ],
)
def test_what_cannot_be_recorded_is_refused_with_the_reason(bundle, call, message):
    assert message in bundle.run(f"task(lambda: {call}, task_id='t')()").error("t")


def test_outside_a_task_nothing_is_recorded_and_in_a_test_run_it_is_printed(bundle, capfd, caplog):
    assert [log_params({"a": 1}), log_metrics({"loss": 1}), log_artifact("a", "text")] == [None] * 3
    body = """
        @task
        def fit(lr):
            log_metrics({"val": {"loss": 0.5}}, step=2)
            log_artifact("report", "# Done")
        fit(0.1)
    """
    assert bundle.test(body).state == "success"
    printed = "".join(capfd.readouterr()) + caplog.text
    assert all(line in printed for line in ("lr = 0.1", "val.loss = 0.5 at step 2", "Artifact report: markdown"))


def test_an_artifact_that_is_logged_again_takes_the_room_of_one(bundle):
    recorded(bundle, "task(lambda: [log_artifact('a', text) for text in ('one', 'two')] and 1, task_id='t')()")
    (file,) = bundle.runtime.storage.files_under("artifacts")
    assert bundle.runtime.storage.read(file) == b"two"


def test_a_hit_refers_to_its_origin_only_within_one_installation(bundle):
    def reused():
        outcome = bundle.run("task(lambda: 1, task_id='t', cache=True)()").outcomes["t"]
        return outcome.was_cached, outcome.reused

    assert [reused(), reused()] == [(False, None), (True, 1)]
    bundle.runtime.installation = "another"
    assert reused() == (True, None)


def made(content, name="a", kind=None):
    return encoded(name, content, kind, Masker(["swordfish"]))


@pytest.mark.parametrize(
    "content, name, kind",
    [
        ("# Title <b>", "a", "markdown"),
        ("<https://example.org> is a link", "a", "markdown"),
        ("  <!doctype html><p>", "a", "html"),
        ("<h1>Title</h1>", "a", "html"),
        ("Plain words", "report.html", "html"),
        ('<svg xmlns="http://www.w3.org/2000/svg"/>', "a", "image"),
        (b"\x89PNG\r\n", "a", "image"),
        (b"anything", "weights.bin", "file"),
    ],
)
def test_the_kind_of_a_text_is_told_by_its_start_or_its_name(content, name, kind):
    assert made(content, name).kind == kind


@pytest.mark.parametrize(
    "content, columns, rows",
    [
        ([{"a": numpy.int8(1)}, {"b": "swordfish"}], ["a", "b"], [[1, None], [None, "***"]]),
        ({"a": numpy.arange(2), "password": ["x", "y"]}, ["a", "password"], [[0, "***"], [1, "***"]]),
        ({"f1": 0.5, "api_key": "x"}, ["name", "value"], [["f1", 0.5], ["api_key", "***"]]),
        ([[1, 2], [3]], ["0", "1"], [[1, 2], [3, None]]),
        ([Guess("cat", "hidden")], ["label"], [["cat"]]),
        ({"loss": [-numpy.inf, numpy.nan]}, ["loss"], [["-inf"], [None]]),
        (numpy.array([[50, 2], [3, 45]]), ["0", "1"], [[50, 2], [3, 45]]),
        ([], [], []),
    ],
)
def test_rows_and_columns_make_a_table(content, columns, rows):
    assert json.loads(made(content).data) == {"columns": columns, "rows": rows}


@pytest.mark.parametrize(
    "data",
    [
        'city,loss\nMünchen,"0,5"\n'.encode("utf-8-sig"),
        'city,loss\rMünchen,"0,5"\r'.encode(),
        '\ncity, loss\r\n\r\nMünchen, "0,5"\r\n  \r\n\r\n'.encode(),
        "city;loss\nMünchen;0,5".encode(),
        "sep=;\r\ncity;loss\r\nMünchen;0,5\r\n".encode(),
        "city\tloss\r\nMünchen\t0,5\r\n".encode("utf-16"),
    ],
)
def test_a_csv_file_makes_the_same_table_however_it_was_saved(data):
    assert json.loads(made(data, "scores.csv").data) == {"columns": ["city", "loss"], "rows": [["München", "0,5"]]}


@pytest.mark.parametrize(
    "name, data, cause",
    [
        ("scores.csv", "city\nMünchen".encode("cp1252"), "not UTF-8"),
        ("report.html", "<p>München".encode("cp1252"), "not UTF-8"),
        ("scores.csv", b'note\n"' + b"never closed\n" * 20_000, "cannot be read as a table"),
    ],
    ids=["table", "page", "quote"],
)
def test_a_file_that_cannot_be_shown_whole_is_refused_but_can_be_kept(name, data, cause):
    with pytest.raises(ValueError, match=f'{cause}.*kind="file"'):
        made(data, name)
    assert made(data, name, "file").data == data


@pytest.mark.slow
@needs("pandas", "matplotlib", "plotly", "PIL", "torch")
def test_the_objects_of_real_libraries_are_numbers_and_artifacts(bundle, tmp_path):
    import pandas
    import plotly.graph_objects
    import torch
    from matplotlib.figure import Figure
    from PIL import Image

    points = []
    bundle.runtime.log_metric = points.append
    logging = "log_metrics({'a': torch.ones(1, requires_grad=True), 'b': numpy.float16(2)}, step=torch.tensor(3))"
    bundle.run(f"import numpy, torch\ntask(lambda: {logging}, task_id='t')()")
    assert [(point.name, point.step, point.value) for point in points] == [("a", 3, 1), ("b", 3, 2)]

    def pixels(content):
        image = made(content)
        assert image.kind == "image"
        return numpy.asarray(Image.open(io.BytesIO(image.data)))

    assert pixels(torch.ones(3, 5, 7, requires_grad=True, dtype=torch.bfloat16)).tolist() == [[[255] * 3] * 7] * 5
    assert pixels(numpy.array([[-1.0, 1.0]])).tolist() == [[0, 255]]
    Image.new("CMYK", (4, 2)).save(tmp_path / "a.jpg")
    assert pixels(tmp_path / "a.jpg").shape[:2] == pixels(Image.open(tmp_path / "a.jpg")).shape[:2] == (2, 4)
    axes = Figure().subplots()
    assert pixels(axes).shape == pixels(axes.figure).shape

    frame = pandas.DataFrame({"n": [1, 2], "figure": [0.5, None]}, index=["cat", "dog"])
    table = {"columns": ["index", "n", "figure"], "rows": [["cat", 1, 0.5], ["dog", 2, None]]}
    assert json.loads(made(frame).data) == table
    assert json.loads(made(pandas.Series([7, 9, 9]).value_counts()).data)["rows"] == [[9, 2], [7, 1]]
    summary = pandas.DataFrame({"label": [1], "n": [2]}).groupby("label").agg({"n": ["min", "max"]})
    assert json.loads(made(summary).data)["columns"] == ["label", "n.min", "n.max"]
    logging = "log_params({'data': pandas.DataFrame({'n': range(5000)})})"
    assert list(recorded(bundle, f"import pandas\ntask(lambda: {logging}, task_id='u')()")) == ["data"]
    assert made(frame.style).kind == "html"
    figure = made(plotly.graph_objects.Figure(plotly.graph_objects.Bar(y=[1, 2])))
    assert (json.loads(figure.data)["data"][0]["y"], b"plotly.js" in figure.script) == ([1, 2], True)

import pytest

from rayflow.model.api.file_formats import FileFormat
from rayflow.model.errors import InvalidError
from rayflow.sdk.secrets.connections import Connection
from rayflow.sdk.secrets.entry_files import env_line
from rayflow.sdk.secrets.secret_files import read_connections, read_variables

TYPED = ["01234", "NO", "1.10", "12:30", "1e3", "0x1F", "1_000", "2024-01-31", "True", "null", "~", "", "7", "true"]


@pytest.fixture
def written(tmp_path):
    def write(name, text):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name, FileFormat.JSON

    return write


def values(found):
    return {key: entry.value for key, entry in read_variables(*found).items()}


@pytest.mark.parametrize(("name", "sign"), [("v.yaml", ": "), (".env.local", "=")])
def test_names_and_values_keep_their_typed_text(written, name, sign):
    lines = [f"{text or 'empty'}{sign}{text}" for text in TYPED]
    assert values(written(name, "\r\n".join(lines))) == {text or "empty": text for text in TYPED}


def test_nested_values_become_json_that_loses_no_digit(written):
    yaml = "base: &base {tries: 3, on: true, zip: 01234}\nmore: {<<: *base, tries: 1.10, none: }"
    assert values(written("v.yml", yaml))["more"] == '{"tries": "1.10", "on": true, "zip": "01234", "none": null}'
    settings = values(written("v.yml", "fit: {shuffle: False, lr: 0.00001, decay: 1.0e-4, dropout: 0.10}"))["fit"]
    assert settings == '{"shuffle": false, "lr": 0.00001, "decay": 1.0e-4, "dropout": 0.10}'
    assert values(written("v.json", '{"a": 1.10, "b": {"a": [1e3, "{"]}}')) == {"a": "1.10", "b": '{"a": [1e3, "{"]}'}


def test_an_env_value_loses_its_quotes_and_comment_and_is_not_expanded(written):
    text = """export a="x # y" # note\nb = '${a}'\n\nc=p#q$HOME # note\nd="two\nlines"\n"""
    assert values(written("v.env", text)) == {"a": "x # y", "b": "${a}", "c": "p#q$HOME", "d": "two\nlines"}


@pytest.mark.parametrize("value", ['{"password": "a #b\\\\\' \\" c"}', "'quoted'", " padded ", "ftp://a:b%20@c"])
def test_an_exported_env_line_reads_back(written, value):
    assert values(written("v.env", env_line("a", value))) == {"a": value}


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("v.env", "a=hunter2\n\n\na=hunter2", "line 4: 'a' is repeated from line 1"),
        ("v.yaml", "c:\n  a: hunter2\n  'a': x", "line 3: 'a' is repeated from line 2"),
        ("v.json", '{"a": {"a": "hunter2"},\n"\\u0061": 1}', "line 2: 'a' is repeated from line 1"),
        ("v.env", "a=1\nhunter2", "line 2: this is not NAME=VALUE"),
        ("v.env", 'a="hunter2', "line 1: this is not NAME=VALUE"),
        ("v.yaml", "a: 1\nb: *hunter2", "line 2: this is not valid YAML"),
        ("v.yaml", "a: !hunter2", "line 1: this tag"),
        ("v.yaml", "a: !!int hunter2", "line 1: this tag"),
        ("v.yaml", "a: {{ hunter2 }}", "line 1: a name must be text"),
        ("v.yaml", "a: &a [*a]", "line 1: this is not valid YAML"),
        ("v.json", '{"a": hunter2}', "line 1: this is not valid JSON"),
    ],
)
def test_a_bad_file_is_refused_by_its_line_and_no_value_is_quoted(written, name, text, said):
    with pytest.raises(InvalidError) as refusal:
        values(written(name, text))
    assert said in str(refusal.value) and "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.yaml", "db: {conn_type: mysql, password: 1.10, port: 3306, extra: {tries: 3}}"),
        ("c.json", '{"db": {"conn_type": "mysql", "password": 1.10, "port": 3306, "extra_dejson": {"tries": 3}}}'),
        ("c.env", 'db={"conn_type": "mysql", "password": 1.10, "port": 3306, "extra": {"tries": 3}}'),
    ],
)
def test_a_numeric_password_is_text(written, name, text):
    expected = Connection("db", "mysql", password="1.10", port=3306, extra={"tries": 3})
    assert read_connections(*written(name, text)) == {"db": expected.as_record()}

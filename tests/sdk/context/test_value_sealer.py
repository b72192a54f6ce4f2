import pytest

from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.envelopes import is_sealed, shown
from rayflow.model.value_tags import STORED_NAME
from rayflow.sdk.definitions.xcom_arg import _items_of, split_ahead


def stored_files(bundle):
    return list(bundle.root.glob("storage/values/*/*"))


@pytest.mark.parametrize(
    "made",
    [
        "word",
        "{'a': ('b', word)}",
        "word.encode()",
        "UserList([word])",
        "UserList([word, bytes(2**17)])",
        "[word, 'x' * 2**20]",
    ],
)
def test_a_secret_is_stored_sealed_and_the_next_task_gets_it_whole_and_masks_it(bundle, made):
    bundle.runtime.variables["api-key"] = "hunter22"
    body = f"""
        from collections import UserList
        from rayflow.sdk.runtime import task_runtime
        a = task(lambda: (lambda word: {made})(Variable.get("api-key")), task_id="a")()
        forget = task(lambda: task_runtime().hidden.clear(), task_id="forget")()
        a >> forget >> task(lambda value: "hunter" + "22" in repr(value) and repr(value)[:40], task_id="b")(a)
    """
    run = bundle.run(body)
    assert "hunter22" in run["b"]
    assert "***" in shown(run.outcomes["b"].values[0].data)
    assert "hunter22" not in str(run.outcomes)
    assert not any(b"hunter22" in file.read_bytes() for file in stored_files(bundle))


def test_a_value_is_sealed_though_its_secret_was_named_only_after_the_push(bundle):
    run = bundle.run("task(lambda ti: ti.xcom_push('early', 'hunter22') or mask_secret('hunter22'), task_id='a')()")
    assert shown(run.runtime.values["a", "early"][UNMAPPED]) == '"***"'


def test_a_value_with_no_secret_is_stored_as_it_is(bundle):
    bundle.runtime.variables["api-key"] = "hunter22"
    run = bundle.run("task(lambda: Variable.get('api-key') and {'max_tokens': 5, 'sort_key': 'id'}, task_id='a')()")
    assert run.outcomes["a"].values[0].data == '{"max_tokens":5,"sort_key":"id"}'


def test_the_files_that_a_sealed_file_refers_to_are_named_where_db_clean_looks(bundle):
    run = bundle.run("task(lambda: {'pwd': 'ab', 'rest': ['x' * 2**20, bytearray(2**17)]}, task_id='a')()")
    names = set(STORED_NAME.findall(run.outcomes["a"].values[0].data))
    assert len(names) == 2
    assert names == {STORED_NAME.search(str(file))[0] for file in stored_files(bundle)}


def test_words_under_a_weak_name_are_no_secrets_to_the_next_task(bundle):
    body = """
        rows = task(lambda: [{"token": "training"}, {"token": "accuracy"}], task_id="a")()
        task(lambda rows: "training accuracy", task_id="b")(rows)
    """
    assert bundle.run(body).outcomes["b"].values[0].data == '"training accuracy"'


@pytest.mark.parametrize(
    "made",
    [
        "OrderedDict(password=word)",
        "defaultdict(str, password=word)",
        "namedtuple('Login', 'user password')('u', word)",
        "SimpleNamespace(db={'url': f'pg://u:{word}@db'}, rest=bytes(2**17))",
        "(path := task_runtime().scratch_folder() / 'c.json').write_text(json.dumps({'password': word})) and path",
    ],
)
def test_a_pickle_or_a_small_file_is_sealed_for_a_secret_that_only_its_name_gives_away(bundle, made):
    body = f"""
        import json
        from collections import OrderedDict, defaultdict, namedtuple
        from rayflow.sdk.runtime import task_runtime
        from types import SimpleNamespace
        task(lambda word="hunter" + "22": {made}, task_id="a")()
    """
    assert is_sealed(bundle.run(body).outcomes["a"].values[0].data)
    assert not any(b"hunter22" in file.read_bytes() for file in stored_files(bundle))


def test_a_sealed_list_is_split_once_for_all_the_forks_that_map_over_it(bundle):
    run = bundle.run("task(lambda: [{'pwd': 'hunter22'}, 'x' * 2**20], task_id='a')()")
    stored, storage = run.outcomes["a"].values[0].data, bundle.runtime.storage
    split_ahead({UNMAPPED: stored}, storage)
    for file in stored_files(bundle):
        file.unlink()
    assert _items_of(storage.open_envelope(stored).text)[0] == {"pwd": "hunter22"}

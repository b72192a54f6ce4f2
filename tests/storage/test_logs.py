import pytest

from rayflow.storage import logs
from rayflow.storage.files import Storage


@pytest.mark.parametrize("published", [None, b"one\ntwo\nthree\n"])
def test_what_was_shipped_outlives_the_attempt_and_never_replaces_its_whole_log(tmp_path, published):
    storage = Storage(str(tmp_path))
    logs.write_part(storage, 7, 0, b"one\n")
    logs.write_part(storage, 7, 4, b"two\n")
    if published:
        logs.write_whole(storage, 7, [published])
    logs.retire_parts(storage, 7)
    assert logs.read_log(storage, 7, 0, 100) == (published or b"one\ntwo\n")
    assert len(storage.files_under("logs")) == 1

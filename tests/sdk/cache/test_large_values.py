"""Large values are digested without walking or reading all of them, and still tell a change."""

import os
from types import SimpleNamespace

import pytest

from rayflow.sdk.cache.state import object_state
from rayflow.sdk.cache.state.fingerprints import Fingerprint
from rayflow.sdk.cache.state.loaded_modules import LoadedModules
from rayflow.sdk.cache.state.outside_files import LARGEST_HASHED
from rayflow.sdk.cache.state.project import Project
from rayflow.sdk.runtime import WorkingFolder


def fingerprint():
    project = Project(SimpleNamespace(working_folder=lambda: WorkingFolder(None)))
    return Fingerprint(project, LoadedModules(project), "/scratch", {})


def rows(last):
    return [{"id": number, "path": f"/data/{number}", "tags": ["a", (1, 2.0)]} for number in range(300)] + [last]


def test_plain_rows_are_digested_in_one_piece():
    digests = fingerprint()
    assert digests.of(rows([1])) == digests.of(rows([1]))
    assert len(digests._known) == 2
    assert "/data/7" in digests.texts
    assert len({fingerprint().of(rows(last)) for last in ([1], (1,), [1.0], [True], {1}, {1: 1}, {1: 2})}) == 7


def test_long_list_that_contains_itself_is_digested():
    (looped := rows(None)).extend([looped] * 300)
    assert fingerprint().of(looped)


def test_large_mapped_file_counts_by_its_version_and_the_part_that_is_mapped(tmp_path, monkeypatch):
    numpy = pytest.importorskip("numpy")
    with (path := tmp_path / "tokens").open("wb") as file:
        file.truncate(LARGEST_HASHED + 1)
    parts_of = object_state.parts_of
    monkeypatch.setattr(object_state, "parts_of", lambda one: None if type(one) is numpy.memmap else parts_of(one))

    def digests():
        whole = numpy.memmap(path, mode="r")
        views = whole, whole[:8], whole[8:16], whole[:16:2], numpy.memmap(path, mode="r", offset=1, shape=8)
        return {fingerprint().of(view) for view in views}

    assert len(before := digests()) == 5
    assert digests() == before
    os.utime(path, (1, 1))
    assert digests().isdisjoint(before)

import pytest

from rayflow.settings import load_settings
from rayflow.store.coordination import triggerers
from rayflow.store.db.database import OUTAGES, Database
from rayflow.triggerer.member import Member
from tests.deployment import environment


@pytest.fixture
def database_url(postgres):
    return postgres.new_database()


def test_a_triggerer_that_freezes_within_a_transaction_does_not_hold_up_another(
    database, database_url, monkeypatch, request, tmp_path
):
    limits = {"triggerer__job_heartbeat_sec": 0.2, "triggerer__triggerer_health_check_threshold": 2}
    settings = load_settings(environment(tmp_path, **limits))
    others = Database(database_url)
    request.addfinalizer(others.close)
    frozen, other = Member(settings, database, print), Member(settings, others, print)
    beats = []

    def freeze(conn):
        monkeypatch.undo()
        beats.append(other.beat())
        return triggerers.members(conn)

    monkeypatch.setattr(triggerers, "members", freeze)
    with pytest.raises(OUTAGES):
        frozen.beat()
    assert beats == [True]
    assert not frozen.beat()

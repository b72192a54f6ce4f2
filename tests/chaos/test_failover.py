"""A real standby is promoted under a running installation, whose old primary stays reachable and read-only."""

import pytest

from tests.deployment import Deployment, eventually
from tests.postgres import NO_POSTGRES, find_programs, throwaway_postgres

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_programs(), reason=NO_POSTGRES)]

COMPONENTS = ("scheduler", "api-server", "dag-processor", "triggerer")
DAG = """
    import time
    from pathlib import Path
    from rayflow import dag, task

    @dag
    def {name}():
        @task
        def held():
            with open("{folder}/{name}.starts", "a") as starts:
                starts.write("started")
            while not Path("{folder}/release").exists():
                time.sleep(0.02)

        @task
        def last():
            pass

        held() >> last()

    {name}()
"""


def fence(primary):
    """Its connections stay open."""
    primary.execute("ALTER SYSTEM SET default_transaction_read_only = on")
    primary.execute("SELECT pg_reload_conf()")


def restart_as_standby(primary):
    primary.run("pg_ctl", "stop", "--wait", "-m", "fast")
    (primary.folder / "data" / "standby.signal").touch()
    primary.start()


def sessions(server, counter):
    return server.execute(f"SELECT {counter} FROM pg_stat_database WHERE datname LIKE 'rayflow%'")


@pytest.mark.parametrize(("address", "demote"), [("moving", restart_as_standby), ("several", fence)])
def test_every_component_follows_a_failover_without_a_restart(tmp_path, address, demote):
    with throwaway_postgres() as primary:
        url = primary.new_database()
        with throwaway_postgres(standby_of=primary) as standby:
            primary.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
            primary.execute("SELECT pg_reload_conf()")
            # As with a name in DNS, moving it leaves the open connections where they are.
            (link := primary.folder / "link").symlink_to(primary.folder)
            url += "/link" if address == "moving" else f",{standby.folder}"
            with Deployment(tmp_path, database__sql_alchemy_conn=url, core__executor="LocalExecutor") as rayflow:
                rayflow.write("before.py", DAG.format(name="before", folder=tmp_path))
                rayflow.unpause("before")
                (running := rayflow.trigger("before")).wait_for("held", "running")
                pids = [rayflow.pid(component) for component in COMPONENTS]

                demote(primary)
                # The components knock at the old primary before there is a new one.
                earlier = sessions(primary, "sessions")
                eventually(lambda: sessions(primary, "sessions") > earlier + len(COMPONENTS))
                standby.run("pg_ctl", "promote", "--wait")
                link.unlink()
                link.symlink_to(standby.folder)

                (tmp_path / "release").touch()
                eventually(lambda: not rayflow.is_busy("before"))
                assert running.states() == {"held": "success", "last": "success"}
                assert (tmp_path / "before.starts").read_text() == "started"
                # The processor writes this, and only notifications make the scheduler start it and the wait end.
                rayflow.write("after.py", DAG.format(name="after", folder=tmp_path))
                rayflow.unpause("after")
                assert rayflow.trigger("after").wait() == "success"
                assert [rayflow.pid(component) for component in COMPONENTS] == pids
                assert "Traceback" not in rayflow.output()

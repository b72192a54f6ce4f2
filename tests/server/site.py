"""A real DAG processor and API server with no scheduler, for the tests of both and of the command line."""

import contextlib

import httpx
import pytest

from rayflow.store.db.database import Database
from tests.deployment import PASSWORD, Deployment, eventually
from tests.postgres import find_programs


def dag_source(dag_id, arguments="", body="EmptyOperator(task_id='only')"):
    return f"from rayflow import *\nwith DAG({dag_id!r}, {arguments}):\n    {body}\n"


class Site(Deployment):
    def __init__(self, folder, database_url=None, **settings):
        url = database_url or f"sqlite:///{folder / 'test.db'}"
        super().__init__(folder, database__sql_alchemy_conn=url, **settings)
        self.database = Database(url)

    def __enter__(self):
        self.database.migrate()
        self.server, self.processor = self.spawn("api-server"), self.spawn("dag-processor")
        try:
            self.http.headers["Authorization"] = f"Bearer {eventually(self._log_in)}"
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in self._others:
            process.terminate()
        for process in self._others:
            process.wait(60)
        self.http.close()
        self.database.close()

    def _log_in(self):
        assert self.server.poll() is None, self.output("api-server")
        with contextlib.suppress(httpx.ConnectError):
            reply = self.http.post(f"{self.url}/auth/token", json={"username": "admin", "password": PASSWORD})
            return reply.json()["access_token"]
        return None

    def until(self, condition):
        def check():
            assert self.processor.poll() is None, self.output("dag-processor")
            return condition()

        return eventually(check, 20)

    def dag(self, dag_id):
        """The details of a DAG that can start runs, or None."""
        reply = self.http.get(f"/dags/{dag_id}/details")
        return reply.json() if reply.is_success and not reply.json()["is_stale"] else None

    def add_dag(self, dag_id, *arguments, **options):
        self.write(f"{dag_id}.py", dag_source(dag_id, *arguments, **options))
        return self.until(lambda: self.dag(dag_id))

    def errors(self):
        return {e["filename"]: e["stack_trace"] for e in self.get("/importErrors", limit=1000)["import_errors"]}

    def error_in(self, file):
        return self.until(lambda: self.errors().get(file))


# For a module whose subject has no SQL of its own, and whose tests all use `site`.
on_one_database = pytest.mark.parametrize("site", ["postgres" if find_programs() else "sqlite"], indirect=True)


@pytest.fixture(scope="module", params=["postgres", "sqlite"])
def site(request, tmp_path_factory):
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgres" else None
    with Site(tmp_path_factory.mktemp("site"), url, core__dagbag_import_timeout=3, api__max_body_mib=1) as running:
        yield running

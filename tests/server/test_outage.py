import itertools

import pytest

from tests.extras import needs
from tests.object_stores import emulated
from tests.postgres import throwaway_postgres
from tests.server.site import Site, dag_source


@pytest.mark.slow
def test_server_and_processor_ride_out_a_restart_of_postgres(postgres, tmp_path):
    with throwaway_postgres() as own, Site(tmp_path, own.new_database()) as site:
        site.add_dag("before")
        own.stop()
        try:
            site.write("during.py", dag_source("during"))
            assert site.http.get("/dags").status_code == 503
            assert site.get("/monitor/health")["metadatabase"] == {"status": "unhealthy"}
            site.until(lambda: "Cannot write to the database" in site.output("dag-processor"))
        finally:
            own.start()
        assert site.trigger("before").get()["state"] == "queued"
        site.until(lambda: site.dag("during"))


@pytest.mark.slow
@needs("moto", "s3fs")
def test_a_request_that_meets_a_storage_outage_may_be_sent_again(tmp_path):
    with emulated("s3", tmp_path) as store:
        site = Site(tmp_path, core__storage=store.url)
        site.environ |= store.environ | {"AWS_MAX_ATTEMPTS": "1"}
        with site:
            site.add_dag("d")
            source = "/dagSources/d"
            store.proxy.spoil(itertools.repeat(502))
            assert site.http.get(source).status_code == 503
            store.proxy.spoil()
            assert "DAG('d'" in site.get(source)["content"]

"""Deciding, once for each bundle, which Airflow release its files are read as."""

import logging
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from rayflow.bundles.airflow_evidence import Evidence, options_for
from rayflow.bundles.configured import configured_bundles, folders_of
from rayflow.model.bundles import AirflowVersion, BundleOptions, Reading
from rayflow.model.errors import RayflowError
from rayflow.settings import Settings
from rayflow.store.db.database import OUTAGES, Database, existing_database
from rayflow.store.definitions import airflow_releases

log = logging.getLogger(__name__)


def decide(
    database: Database, bundle: str, setting: AirflowVersion | None, evidence: Callable[[], Evidence]
) -> tuple[Reading, BundleOptions]:
    """Return a bundle's reading, and the options that tell it to whoever loads its files."""
    with database.read() as conn:
        reading, imported = airflow_releases.get_reading(conn, bundle), airflow_releases.imported_version(conn)
    if setting:
        if reading != (wanted := Reading(setting, "setting")):
            with database.write() as conn:
                airflow_releases.save_reading(conn, bundle, wanted)
        return wanted, BundleOptions(setting)
    if reading.version is None:
        found = evidence()
        # A further bundle may have come from another Airflow than the one that was imported.
        if found.version:
            decision, why = Reading(found.version, "files"), found.why
        elif imported and found.why:
            decision, why = Reading(imported, "import"), "its database was imported"
        else:
            return reading, replace(found.as_options(), airflow_exceptions=reading.exceptions)
        with database.write() as conn:
            reading = airflow_releases.decide_once(conn, bundle, decision)
        log.info("The bundle %s is read as Airflow %s from now on, since %s", bundle, decision.version, why)
    return reading, BundleOptions(reading.version, airflow_exceptions=reading.exceptions)


def local_reading(settings: Settings, folder: Path) -> BundleOptions:
    """Return how a DAG folder on this machine is read: as the installation reads it, if it is one of its bundles."""
    origins = configured_bundles(settings)
    local = (name for name, origin in origins.items() if not origin.is_git)
    bundle = next((name for name in local if folders_of(origins[name], settings)["dags"] == folder), None)
    if setting := (bundle and origins[bundle].airflow_version) or settings.core.airflow_version:
        return BundleOptions(setting)
    reading = Reading()
    # A folder can be checked while its installation is down, or is yet to be made.
    with suppress(RayflowError, *OUTAGES):
        if bundle and (database := existing_database(settings)):
            with closing(database), database.read() as conn:
                reading = airflow_releases.get_reading(conn, bundle)
    options = BundleOptions(reading.version) if reading.version else options_for(folder, settings.core)
    return replace(options, airflow_exceptions=reading.exceptions)

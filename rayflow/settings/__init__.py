"""Settings, from `RAYFLOW__SECTION__KEY`, `AIRFLOW__SECTION__KEY`, `rayflow.toml` in the home and `airflow.cfg`."""

from rayflow.settings.handing_down import (
    adopt_environment,
    ensure_airflow_home,
    leave_for,
    shared_environment,
    without_credentials,
)
from rayflow.settings.schema import (
    EXECUTORS,
    Api,
    ApiAuth,
    Core,
    DagProcessor,
    Oidc,
    Scheduler,
    Seconds,
    Settings,
    Spot,
    is_private_url,
    project_folders,
)
from rayflow.settings.sources import home_folder, load_settings, raw_settings, settings

__all__ = [
    "EXECUTORS",
    "Api",
    "ApiAuth",
    "Core",
    "DagProcessor",
    "Oidc",
    "Scheduler",
    "Seconds",
    "Settings",
    "Spot",
    "adopt_environment",
    "ensure_airflow_home",
    "home_folder",
    "is_private_url",
    "leave_for",
    "load_settings",
    "project_folders",
    "raw_settings",
    "settings",
    "shared_environment",
    "without_credentials",
]

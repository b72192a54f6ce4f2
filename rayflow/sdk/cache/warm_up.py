"""What a process does once, so that the attempts that it runs or forks have less to do as they are recorded."""

from rayflow.sdk.cache.state import environment, loaded_modules, packages
from rayflow.sdk.cache.tracing import inotify


def before_a_recorded_attempt() -> None:
    inotify.keep_instance()
    loaded_modules.scan_before_forks()
    environment.started_with()
    packages.refresh()

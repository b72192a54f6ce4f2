"""Every setting that Rayflow has, with its type and its default."""

import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta, Struct, field

Seconds = Annotated[float, Meta(gt=0)]
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]

EXECUTORS = ("RayExecutor", "LocalExecutor", "SequentialExecutor")
NO_XCOM_BACKEND = (
    "",
    "airflow.models.xcom.BaseXCom",
    "airflow.sdk.bases.xcom.BaseXCom",
    "airflow.sdk.execution_time.xcom.BaseXCom",
)
CLOUDS = ("aws", "gcp", "azure")
# With a host or without one. The path has only characters that need no escaping, since it goes into cookies and pages.
BASE_URL = re.compile(
    r"(?P<origin>https?://(?:[\w.-]+|\[[\da-f:.]+\])(?::\d+)?)?(?P<path>(?:/[\w~-][\w.~-]*)*)/*", re.I | re.A
)


class Core(Struct, frozen=True):
    dags_folder: str = "dags"
    # Unset: the folder named plugins beside the DAG folder.
    plugins_folder: str | None = None
    # Likewise. It has airflow_local_settings.py.
    config_folder: str | None = None
    executor: str = "RayExecutor"
    # 0 is unlimited.
    parallelism: Count = 0
    max_active_tasks_per_dag: Positive | None = None
    max_active_runs_per_dag: Positive = 16
    max_map_length: Positive = 100_000
    dags_are_paused_at_creation: bool = True
    dagbag_import_timeout: Seconds = 30
    dag_discovery_safe_mode: bool = True
    # Unset: that of airflow_version or, with none, glob for all but the lines that can only be expressions.
    dag_ignore_file_syntax: Literal["glob", "regexp"] | None = None
    default_timezone: str = "UTC"
    default_task_retries: Count = 0
    default_task_retry_delay: Annotated[float, Meta(ge=0)] = 300
    killed_task_cleanup_time: Seconds = 10
    task_success_overtime: Seconds = 20
    callback_timeout: Seconds = 600
    # On each node.
    max_templates: Positive = 24
    template_memory_fraction: Annotated[float, Meta(ge=0, le=1)] = 0.2
    # Of each attempt. The middle of a longer one is left out.
    max_log_mib: Positive = 100
    airflow_version: Literal[2, 3] | None = None
    fernet_key: str | None = None
    # An fsspec URL. Unset: the folder named storage in the home.
    storage: str | None = None
    # On each machine, for the files that its tasks have fetched.
    file_cache_mib: Count = 20_480
    execution_api_server_url: str | None = None
    # Unset: where Airflow looks for its airflow.cfg.
    airflow_config: str | None = None
    # The path of a subclass of BaseXCom.
    xcom_backend: str = ""

    def __post_init__(self) -> None:
        for name in self.executors:
            if name not in EXECUTORS:
                raise ValueError(f"executor {name!r} is not one of {', '.join(EXECUTORS)}")

    @property
    def executors(self) -> list[str]:
        return [name.strip() for name in self.executor.split(",")]

    @property
    def has_xcom_backend(self) -> bool:
        return self.xcom_backend not in NO_XCOM_BACKEND

    @property
    def slots(self) -> int:
        """How many attempts may be in flight at once, or 0 for any number."""
        return 1 if "SequentialExecutor" in self.executors else self.parallelism


class Database(Struct, frozen=True):
    sql_alchemy_conn: str | None = None


class Api(Struct, frozen=True):
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=1, le=65535)] = 8080
    # Where people reach the server, if that is through a proxy.
    base_url: str = ""
    # Certificates of further authorities, for clients of a server that is behind TLS.
    ssl_ca_file: str | None = None
    admin_password: str | None = None
    maximum_page_limit: Positive = 1000
    max_body_mib: Positive = 16

    def __post_init__(self) -> None:
        self._base_url_part("path")

    @property
    def origin(self) -> str:
        """The scheme and host of `base_url`, or "" if it names none."""
        return self._base_url_part("origin").lower()

    @property
    def prefix(self) -> str:
        """The path of `base_url`, with no slash at its end."""
        return self._base_url_part("path")

    def _base_url_part(self, name: str) -> str:
        if not (parts := BASE_URL.fullmatch(self.base_url)):
            raise ValueError("base_url must be like https://example.com/rayflow, with no query, password or escapes")
        return parts[name] or ""


class Webserver(Struct, frozen=True):
    show_trigger_form_if_no_params: bool = True


class ApiAuth(Struct, frozen=True):
    jwt_expiration_time: Seconds = 86400
    # Wrong passwords for one user from one address, within `login_window`.
    max_login_failures: Positive = 10
    login_window: Seconds = 300


class Oidc(Struct, frozen=True):
    # Unset: there is no single sign-on.
    issuer: str = ""
    client_id: str = ""
    client_secret: str | None = None
    scopes: str = "openid profile email"
    username_claim: str = "preferred_username"
    groups_claim: str = "groups"
    # The groups that have each role. Submitters may also submit code, and are operators unless they are admins.
    admins: list[str] = []
    operators: list[str] = []
    submitters: list[str] = []
    viewers: list[str] = []
    # The claim that tells a person's team, if not that of the groups, and the team for each value. The first counts.
    team_claim: str | None = None
    teams: dict[str, str] = {}

    def __post_init__(self) -> None:
        has_rules = any((self.admins, self.operators, self.submitters, self.viewers))
        if not (self.issuer or self.client_id or has_rules):
            return
        if not is_private_url(self.issuer):
            raise ValueError("issuer must be the provider's URL, and begin with https:// unless it is on this machine")
        if not self.client_id:
            raise ValueError("client_id must be set")
        if not has_rules:
            raise ValueError(
                "one of admins, operators, submitters and viewers must name a group, or nobody is admitted"
            )
        if "openid" not in self.scopes.split():
            raise ValueError("scopes must include openid, with spaces between them")

    @property
    def sets_teams(self) -> bool:
        return bool(self.team_claim or self.teams)


def is_private_url(url: str) -> bool:
    """Whether nobody on the network can read what is sent there."""
    parts = urlsplit(url)
    is_local = parts.hostname in ("127.0.0.1", "::1", "localhost")
    return bool(parts.hostname) and (parts.scheme == "https" or (parts.scheme == "http" and is_local))


class Ray(Struct, frozen=True):
    address: str | None = None
    num_cpus: Count | None = None
    num_gpus: Count | None = None
    # Of this machine, when it is the only one.
    resources: dict[str, float] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    dashboard: bool = True
    # Where people's browsers reach it, if that is not the address that Ray gives.
    dashboard_url: str | None = None


class Scheduler(Struct, frozen=True):
    scheduler_heartbeat_sec: Seconds = 3
    task_instance_heartbeat_sec: Seconds = 5
    task_instance_heartbeat_timeout: Seconds = 60
    task_instance_heartbeat_timeout_detection_interval: Seconds = 1
    # How long a preempted task has to save a checkpoint, before it is stopped.
    preemption_grace_period: Seconds = 60
    max_dagruns_to_create_per_loop: Positive = 10
    # When off, DAGs run only when they are triggered.
    use_job_schedule: bool = True
    create_cron_data_intervals: bool | None = None
    create_delta_data_intervals: bool | None = None
    catchup_by_default: bool | None = None


class DagProcessor(Struct, frozen=True):
    min_file_process_interval: Annotated[float, Meta(ge=0)] = 30
    parsing_processes: Positive | None = None
    # Another spelling of the same.
    parsing_workers: Positive | None = None
    # Further bundles, as JSON or as tables.
    dag_bundle_config_list: str | list[dict[str, Any]] = "[]"
    # Of memory, for the process that parses one file.
    max_parse_mib: Positive = 4096
    max_file_mib: Positive = 32
    max_snapshot_mib: Positive = 256
    max_snapshot_files: Positive = 20_000


class Operators(Struct, frozen=True):
    default_deferrable: bool = False


class Sensors(Struct, frozen=True):
    default_timeout: Seconds = 7 * 86400


class Triggerer(Struct, frozen=True):
    job_heartbeat_sec: Seconds = 3
    # After so long, the waits of a silent triggerer move to others, and a trigger that blocks moves out of their way.
    triggerer_health_check_threshold: Seconds = 15


class Smtp(Struct, frozen=True):
    smtp_host: str = "localhost"
    smtp_port: int = 25
    smtp_starttls: bool = True
    smtp_ssl: bool = False
    smtp_user: str | None = None
    smtp_password: str | None = None
    smtp_mail_from: str = "rayflow@localhost"
    smtp_timeout: Seconds = 30


class Spot(Struct, frozen=True):
    # The clouds whose notices each node's agent reads, as a comma list. Unset: none, and no request is made.
    notices: str = ""
    # All three clouds answer at this address.
    metadata_url: str = "http://169.254.169.254"

    def __post_init__(self) -> None:
        for name in self.clouds:
            if name not in CLOUDS:
                raise ValueError(f"cloud {name!r} is not one of {', '.join(CLOUDS)}")

    @property
    def clouds(self) -> list[str]:
        return self.notices.lower().replace(",", " ").split()


class Secrets(Struct, frozen=True):
    # The path of a class. Its arguments, `backend_kwargs`, are left out here, since they may be secret.
    backend: str = ""


class Workers(Struct, frozen=True):
    secrets_backend: str = ""


class Retention(Struct, frozen=True):
    # How long history is kept. Unset: for ever.
    days: Annotated[float, Meta(gt=0)] | None = None


class Settings(Struct, frozen=True):
    home: Path
    core: Core = field(default_factory=Core)
    database: Database = field(default_factory=Database)
    api: Api = field(default_factory=Api)
    webserver: Webserver = field(default_factory=Webserver)
    api_auth: ApiAuth = field(default_factory=ApiAuth)
    oidc: Oidc = field(default_factory=Oidc)
    ray: Ray = field(default_factory=Ray)
    scheduler: Scheduler = field(default_factory=Scheduler)
    dag_processor: DagProcessor = field(default_factory=DagProcessor)
    operators: Operators = field(default_factory=Operators)
    sensors: Sensors = field(default_factory=Sensors)
    triggerer: Triggerer = field(default_factory=Triggerer)
    smtp: Smtp = field(default_factory=Smtp)
    spot: Spot = field(default_factory=Spot)
    secrets: Secrets = field(default_factory=Secrets)
    workers: Workers = field(default_factory=Workers)
    retention: Retention = field(default_factory=Retention)

    @property
    def database_url(self) -> str:
        return self.database.sql_alchemy_conn or f"sqlite:///{self.home / 'rayflow.db'}"

    @property
    def storage_url(self) -> str:
        url = self.core.storage or str(self.home / "storage")
        return url if "://" in url else str(Path(url).expanduser().absolute())

    @property
    def bundle_folders(self) -> dict[str, Path]:
        """Where each top-level folder of a snapshot comes from."""
        return self.folders_around(Path(self.core.dags_folder).expanduser().absolute())

    def folders_around(self, dags: Path) -> dict[str, Path]:
        chosen = {"plugins": self.core.plugins_folder, "config": self.core.config_folder}
        return project_folders(dags) | {name: Path(one).expanduser().absolute() for name, one in chosen.items() if one}

    @property
    def class_paths(self) -> list[str]:
        """The backends that are set."""
        xcom_backend = self.core.xcom_backend if self.core.has_xcom_backend else ""
        return list(filter(None, (self.secrets.backend, self.workers.secrets_backend, xcom_backend)))

    @property
    def admin_password_file(self) -> Path:
        return self.home / "admin-password"

    @property
    def run_folder(self) -> Path:
        return self.home / "run"

    @property
    def public_url(self) -> str:
        """Where links that people follow begin."""
        return (self.api.origin or self.api_url) + self.api.prefix

    @property
    def api_url(self) -> str:
        """Where the server is reached from its own machine."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.api.host, self.api.host)
        return f"http://[{host}]:{self.api.port}" if ":" in host else f"http://{host}:{self.api.port}"

    @property
    def execution_api_url(self) -> str:
        return (self.core.execution_api_server_url or f"{self.api_url}/execution").rstrip("/")


def project_folders(dags: Path) -> dict[str, Path]:
    """A DAG folder, and those beside it that Airflow and Astronomer projects import from."""
    return {"dags": dags} | {name: dags.parent / name for name in ("plugins", "include", "config")}


@cache
def known_names() -> frozenset[tuple[str, str]]:
    """The section and the key of each setting."""
    sections = msgspec.structs.fields(Settings)
    return frozenset((one.name, key) for one in sections for key in getattr(one.type, "__struct_fields__", ()))

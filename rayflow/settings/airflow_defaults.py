"""Airflow's own settings: what each is called now, and its default in Airflow 2 and 3."""

import tomllib
from functools import cache
from pathlib import Path

# A section and a key, in lower case.
Name = tuple[str, str]

RELEASES = (3, 2)
# Stands for Airflow's home in a default.
HOME = "{AIRFLOW_HOME}"

RENAMED_SECTIONS = {"kubernetes": "kubernetes_executor"}
# By the old section and the new one: the keys that moved. `old=new` is one that was renamed too.
MOVES = {
    ("core", "core"): """
        dag_concurrency=max_active_tasks_per_dag non_pooled_task_slot_count=default_pool_task_slot_count
        max_num_rendered_ti_fields_per_task=num_dag_runs_to_retain_rendered_fields
    """,
    ("core", "dag_processor"): "dag_file_processor_timeout",
    ("core", "database"): """
        sql_alchemy_conn sql_engine_encoding sql_engine_collation_for_ids sql_alchemy_pool_enabled sql_alchemy_schema
        sql_alchemy_pool_size sql_alchemy_max_overflow sql_alchemy_pool_recycle sql_alchemy_pool_pre_ping
        sql_alchemy_connect_args load_default_connections max_db_retries
    """,
    ("core", "logging"): """
        base_log_folder remote_logging remote_log_conn_id remote_base_log_folder encrypt_s3_logs logging_level
        fab_logging_level logging_config_class colored_console_log colored_log_format colored_formatter_class
        log_format simple_log_format task_log_prefix_template log_filename_template task_log_reader
        log_processor_filename_template dag_processor_manager_log_location
    """,
    ("admin", "core"): """
        hide_sensitive_variable_fields=hide_sensitive_var_conn_fields sensitive_variable_fields=sensitive_var_conn_names
    """,
    ("celery", "operators"): "default_queue",
    ("celery", "logging"): "worker_log_server_port",
    ("metrics", "metrics"): "statsd_allow_list=metrics_allow_list statsd_block_list=metrics_block_list",
    ("scheduler", "metrics"): "statsd_on statsd_host statsd_port statsd_prefix stat_name_handler",
    ("scheduler", "scheduler"): """
        processor_poll_interval=scheduler_idle_sleep_time deactivate_stale_dags_interval=parsing_cleanup_interval
        local_task_job_heartbeat_sec=task_instance_heartbeat_sec
        scheduler_zombie_task_threshold=task_instance_heartbeat_timeout
        zombie_detection_interval=task_instance_heartbeat_timeout_detection_interval
    """,
    ("scheduler", "dag_processor"): """
        min_file_process_interval parsing_processes max_threads=parsing_processes file_parsing_sort_mode
        dag_dir_list_interval=refresh_interval max_callbacks_per_loop stale_dag_threshold print_stats_interval
        parsing_pre_import_modules
    """,
    ("triggerer", "triggerer"): "default_capacity=capacity",
    ("webserver", "api"): """
        base_url web_server_host=host web_server_port=port workers web_server_worker_timeout=worker_timeout
        web_server_ssl_cert=ssl_cert web_server_ssl_key=ssl_key expose_config secret_key enable_swagger_ui
        grid_view_sorting_order log_fetch_timeout_sec hide_paused_dags_by_default default_wrap
        auto_refresh_interval require_confirmation_dag_change instance_name
    """,
    ("workers", "core"): "execution_api_server_url",
}
RENAMED = {
    (old, key.partition("=")[0]): (new, key.rpartition("=")[2])
    for (old, new), keys in MOVES.items()
    for key in keys.split()
}


def normalized(section: str, key: str) -> Name:
    """Spell a name as a variable would, which has no dots."""
    return section.lower().replace(".", "_"), key.lower()


def current_name(name: Name) -> Name:
    section, key = name
    return RENAMED.get(name) or (RENAMED_SECTIONS.get(section, section), key)


@cache
def defaults_of(release: int) -> dict[Name, str]:
    """Return one release's defaults, by current name."""
    return {
        (section, key): value if isinstance(value, str) else value[str(release)]
        for section, keys in _table().items()
        for key, value in keys.items()
        if isinstance(value, str) or str(release) in value
    }


@cache
def _table() -> dict[str, dict[str, str | dict[str, str]]]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def is_default(name: Name, value: str, release: int) -> bool:
    """Whether a value is the release's default, wherever its home was. An empty one is, if there is no default."""
    default = defaults_of(release).get(name, "")
    if HOME in default:
        before, _, after = default.partition(HOME)
        return value.startswith(before) and value.endswith(after)
    return _comparable(value) == _comparable(default)


def _comparable(text: str) -> str | float:
    try:
        return float(text)
    except ValueError:
        return "".join(text.lower().split())

"""Which settings DAG code must never see, and which are Airflow's alone."""

from rayflow.settings.airflow_defaults import Name, current_name

# They open the database, the API or the queue of an installation, be it Rayflow's or Airflow's.
CREDENTIALS = {
    ("core", "fernet_key"),
    ("core", "internal_api_secret_key"),
    ("api", "admin_password"),
    ("api", "secret_key"),
    ("api_auth", "jwt_secret"),
    ("oidc", "client_secret"),
    ("dag_processor", "dag_bundle_config_list"),
    ("database", "sql_alchemy_conn"),
    ("database", "sql_alchemy_conn_async"),
    ("database", "sql_alchemy_engine_args"),
    ("celery", "broker_url"),
    ("celery", "result_backend"),
    ("celery", "flower_basic_auth"),
    ("celery_broker_transport_options", "sentinel_kwargs"),
    ("keycloak_auth_manager", "client_secret"),
}
# An Airflow on the same machine must keep its database, executor and ports to itself.
NEVER_INHERITED = {
    ("database", "sql_alchemy_conn"),
    ("core", "executor"),
    ("core", "execution_api_server_url"),
    ("api", "host"),
    ("api", "port"),
    ("api", "base_url"),
}
# A key with such an ending says where to get the value of the key without it.
INDIRECT = ("_cmd", "_secret")
# The keys that can be given so, besides those that providers mark as sensitive.
MAY_BE_INDIRECT = {
    ("smtp", "smtp_password"),
    ("secrets", "backend_kwargs"),
    ("workers", "secrets_backend_kwargs"),
    ("sentry", "sentry_dsn"),
}


def is_credential(name: Name) -> bool:
    """Whether a setting is a credential under any of its names, or says where to get one."""
    section, key = name
    keys = {key, *(key.removesuffix(ending) for ending in INDIRECT)}
    return any(current_name((section, one)) in CREDENTIALS for one in keys)

"""Which of Rayflow's objects each name under `airflow` is."""

import re
from collections import defaultdict
from functools import cache

# Each group is a set of names, by the Rayflow module that has them. `Theirs=Ours` renames one.
# A module in brackets is not Rayflow's.
GROUPS: dict[str, dict[str, str]] = {
    "dag 2": {"compat.dags": "DAG=Airflow2DAG dag=airflow_2_dag"},
    "dag 3": {"compat.dags": "DAG=Airflow3DAG dag=airflow_3_dag"},
    "decorators": {"operators.decorators": "task setup teardown", "sdk.definitions.task_group": "task_group"},
    "decorator bases": {
        "operators.decorators": "TaskDecorator task_decorator_factory",
        "operators.provider_bases": "DecoratedOperator=FunctionHolder is_async_callable",
        "compat.utilities": "get_unique_task_id",
        "operators.python": "determine_kwargs",
    },
    "operator": {
        "sdk.bases.operator": "BaseOperator MappedOperator Operator=BaseOperator",
        "sdk.bases.operator_link": "BaseOperatorLink",
        "operators.provider_bases": "BaseAsyncOperator",
    },
    "resumable jobs": {"sdk.bases.resumable_job": "ResumableJobMixin ResumeDecision"},
    "link values": {"sdk.bases.operator_link": "XCom"},
    "providers": {"sdk.providers": "ProvidersManager ProvidersManagerTaskRuntime=ProvidersManager"},
    "stats": {"compat.utilities": "Stats"},
    "stats factory": {"compat.utilities": "get_stats_factory"},
    "asset schemes": {"sdk.extensions.hook_lineage": "_get_normalized_scheme=normalized_scheme"},
    "hook lineage": {
        "sdk.extensions.hook_lineage": """
            get_hook_lineage_collector HookLineageCollector HookLineageReader HookLineage AssetLineageInfo
        """
    },
    "modules": {"sdk.providers": "import_string", "compat.utilities": "qualname iter_namespace is_valid_dotpath"},
    "utilities": {
        "compat.utilities": "to_boolean convert_camel_to_snake validate_key patch_environ add_deprecated_classes",
        "(hashlib)": "md5",
        "(getpass)": "getuser",
    },
    "yaml": {"(yaml)": "load safe_load safe_load_all dump safe_dump safe_dump_all FullLoader SafeLoader YAMLError"},
    "kerberos": {"compat.utilities": "renew_from_kt"},
    "scripts": {"operators.provider_bases": "write_python_script", "operators.virtualenv": "prepare_virtualenv"},
    "trigger function": {"compat.triggering": "trigger_dag"},
    "local client": {"compat.triggering": "Client=LocalClient get_current_api_client=LocalClient"},
    "lineage entities": {"compat.lineage_entities": "AUTO Column File Table Tag User"},
    "cron mixin": {"timetables.cron_mixin": "CronMixin"},
    "nodes": {
        "sdk.definitions.edges": "DependencyMixin=Linkable TaskMixin=Linkable DAGNode=Linkable",
        "sdk.definitions.abstract_operator": "AbstractOperator=Task",
    },
    "edges": {"sdk.definitions.edges": "chain chain_linear cross_downstream Label EdgeModifier=Label"},
    "groups": {"sdk.definitions.task_group": "TaskGroup task_group"},
    "params": {"sdk.definitions.params": "Param ParamsDict DagParam"},
    "xcom": {
        "sdk.definitions.xcom_arg": "XComArg PlainXComArg=TaskOutput literal",
        "model.dag_spec": "XCOM_RETURN_KEY=RETURN_KEY",
    },
    "context": {"sdk.context.task_context": "Context get_current_context context_merge context_to_airflow_vars"},
    "parsing": {"compat.helpers": "get_parsing_context"},
    "runs": {
        "sdk.context.dag_run": "DagRun DagRunProtocol=DagRun",
        "sdk.context.task_instance": """
            TaskInstance RuntimeTaskInstance=TaskInstance RuntimeTaskInstanceProtocol=TaskInstance TaskInstanceKey
        """,
    },
    "variables": {"sdk.secrets.variables": "Variable"},
    "connections": {"sdk.secrets.connections": "Connection BaseHook"},
    "assets": {
        "sdk.definitions.assets": """
            Asset Dataset Model BaseAsset AssetAlias AssetAll AssetAny AssetWatcher AssetAccessControl AssetRef
            AssetNameRef AssetUriRef AssetOrTimeSchedule AssetTriggeredTimetable BaseDataset=BaseAsset
            DatasetAlias=AssetAlias DatasetAll=AssetAll DatasetAny=AssetAny DatasetOrTimeSchedule=AssetOrTimeSchedule
            DatasetTriggeredTimetable=AssetTriggeredTimetable
        """,
        "sdk.context.asset_events": "Metadata AssetEvent DatasetEvent=AssetEvent",
    },
    "asset decorator": {"operators.asset_decorator": "asset"},
    "sensor bases": {"sdk.bases.sensor": "BaseSensorOperator PokeReturnValue poke_mode_only"},
    "trigger bases": {
        "sdk.triggers": """
            BaseTrigger BaseEventTrigger TriggerEvent BaseTaskEndEvent TaskSuccessEvent TaskFailedEvent
            TaskSkippedEvent StartTriggerArgs
        """
    },
    "deadlines": {
        "sdk.notifications.deadlines": """
            DeadlineAlert DeadlineReference VariableInterval Callback AsyncCallback=Callback SyncCallback=Callback
        """
    },
    "retries": {"sdk.bases.retry_policy": "RetryAction RetryDecision RetryPolicy RetryRule ExceptionRetryPolicy"},
    "weights": {"sdk.definitions.options": "PriorityWeightStrategy"},
    "state stores": {"sdk.context.state_stores": "NEVER_EXPIRE"},
    "object storage": {"sdk.files.object_storage": "ObjectStoragePath"},
    "notifier": {"sdk.notifications.notifier": "BaseNotifier"},
    "secrets": {
        "sdk.secrets.masking": "mask_secret redact",
        "sdk.secrets.secrets_masker": """
            SecretsMasker Redactable Redacted should_hide_value_for_key _secrets_masker=secrets_masker
        """,
    },
    "secrets backends": {
        "sdk.secrets.backends": """
            BaseSecretsBackend EnvironmentVariablesBackend MetastoreBackend LocalFilesystemBackend load_variables
            load_connections_dict
        """
    },
    "policies": {"sdk.extensions.policies": "hookimpl"},
    "listeners": {"sdk.extensions.listeners": "hookimpl"},
    "xcom backends": {"sdk.values.xcom_backends": "BaseXCom XComResult resolve_xcom_backend"},
    "xcom backends 2": {"sdk.values.xcom_backends": "BaseXCom=Airflow2BaseXCom resolve_xcom_backend"},
    "xcom json": {"sdk.values.xcom_backends": "XComEncoder XComDecoder"},
    "conf": {"sdk.context.configuration": "conf"},
    "states": {
        "compat.states": "State TriggerRule DagRunType DagRunTriggeredByType",
        "model.states": "DagRunState=RunState TaskInstanceState=TaskState",
        "sdk.definitions.options": "WeightRule",
    },
    "not set": {"sdk.placeholders": "NOTSET ArgNotSet", "compat.utilities": "SET_DURING_EXECUTION is_arg_set"},
    "version": {"compat.version": "__version__=AIRFLOW_VERSION"},
    "conf module": {
        "sdk.context.configuration": "get getboolean getint getfloat has_option getsection as_dict remove_option",
        "compat.helpers": "AIRFLOW_HOME get_airflow_home",
        "sdk.secrets.backends": "ensure_secrets_loaded get_custom_secret_backend",
    },
    "version checks": {
        "compat.version": """
            AIRFLOW_V_3_0_PLUS AIRFLOW_V_3_1_PLUS AIRFLOW_V_3_1_3_PLUS AIRFLOW_V_3_2_PLUS AIRFLOW_V_3_3_PLUS
            AIRFLOW_V_3_4_PLUS get_base_airflow_version_tuple
        """,
    },
    "version module": {"compat.version": "version=AIRFLOW_VERSION"},
    "exceptions": {
        "sdk.exceptions": """
            AirflowException AirflowSkipException AirflowFailException AirflowSensorTimeout AirflowTaskTimeout
            AirflowTaskTerminated=TaskTerminated AirflowNotFoundException AirflowBadRequest AirflowConfigException
            AirflowOptionalProviderFeatureException AirflowTimetableInvalid AirflowDagCycleException TaskNotFound
            AirflowDagDuplicatedIdException DuplicateTaskIdFound DagNotFound DagRunNotFound DagRunAlreadyExists
            XComNotFound ParamValidationError AirflowProviderDeprecationWarning AirflowRuntimeError=AirflowException
            AirflowClusterPolicyViolation AirflowClusterPolicySkipDag AirflowClusterPolicyError AirflowPluginException
            AirflowRescheduleException TaskDeferred TaskDeferralError TaskDeferralTimeout
            RemovedInAirflow3Warning=AirflowProviderDeprecationWarning
            RemovedInAirflow4Warning=AirflowProviderDeprecationWarning
        """
    },
    "timetables": {
        "timetables": """
            CronDataIntervalTimetable DeltaDataIntervalTimetable CronTriggerTimetable DeltaTriggerTimetable
            MultipleCronTriggerTimetable EventsTimetable NullTimetable OnceTimetable ContinuousTimetable
            Timetable DagRunInfo DataInterval TimeRestriction
        """
    },
    "timezone": {
        "sdk.timezone": """
            utc utcnow datetime parse is_localized is_naive make_aware make_naive coerce_datetime convert_to_utc
            parse_timezone from_timestamp
        """
    },
    "dates": {
        "sdk.timezone": "days_ago parse_execution_date=parse",
        "timetables": "cron_presets=CRON_PRESETS",
        "(datetime)": "datetime timedelta",
    },
    "backports": {
        "(functools)": "cached_property cache",
        "(typing)": "Literal ParamSpec Protocol Self TypedDict TypeGuard runtime_checkable",
    },
    "files": {"(tempfile)": "TemporaryDirectory"},
    "host": {"(socket)": "get_hostname=getfqdn getfqdn"},
    "hooks": {"operators.hooks": "SubprocessHook FSHook", "operators.shell.subprocesses": "SubprocessResult"},
    "macros": {
        "sdk.context.macros": """
            ds_add ds_format datetime_diff_for_humans datetime timedelta dateutil time uuid random json
        """
    },
    "logging": {"sdk.logs": "LoggingMixin"},
    "plugins": {"sdk.context.plugins": "AirflowPlugin"},
    "helpers": {"compat.helpers": "apply_defaults chunks exactly_one merge_dicts prune_dict timeout"},
    "settings": {
        "compat.helpers": "AIRFLOW_HOME DAGS_FOLDER PLUGINS_FOLDER TIMEZONE",
        "compat.sessions": "Session",
        "compat.utilities": "configure_orm",
        "sdk.extensions.policies": "pod_mutation_hook dag_policy task_policy task_instance_mutation_hook",
        "sdk.context.configuration": "conf",
    },
    "dagbag": {"bundles.loading.dagbag": "DagBag"},
    "cycles": {"compat.helpers": "check_cycle test_cycle=check_cycle"},
    "send email": {"sdk.notifications.mail": "send_email send_email_smtp=send_email build_mime_message"},
    "email": {"operators.email": "EmailOperator"},
    "bash": {"operators.bash": "BashOperator"},
    "empty": {"operators.empty": "EmptyOperator DummyOperator=EmptyOperator"},
    "python": {
        "operators.python": "PythonOperator BranchPythonOperator ShortCircuitOperator",
        "operators.virtualenv": """
            PythonVirtualenvOperator ExternalPythonOperator BranchPythonVirtualenvOperator
            BranchExternalPythonOperator is_venv_installed
        """,
        "operators.decorators": "task",
        "operators.provider_bases": "_SERIALIZERS=serializers",
        "sdk.context.task_context": "get_current_context",
    },
    "branch bases": {"operators.branch": "BaseBranchOperator BranchMixIn", "sdk.bases.skip_mixin": "SkipMixin"},
    "branches": {"operators.branch": "LatestOnlyOperator BranchDateTimeOperator BranchDayOfWeekOperator WeekDay"},
    "trigger": {"operators.trigger_dagrun": "TriggerDagRunOperator TriggerDagRunLink DagIsPaused"},
    "sensors": {
        "operators.sensors.basic": "PythonSensor BashSensor FileSensor DecoratedSensorOperator=DecoratedSensor"
    },
    "time sensors": {
        "operators.sensors.temporal": """
            DateTimeSensor DateTimeSensorAsync TimeSensor TimeSensorAsync TimeDeltaSensor TimeDeltaSensorAsync
            WaitSensor DayOfWeekSensor
        """,
        "operators.branch": "WeekDay",
    },
    "triggers": {
        "operators.triggers": """
            DateTimeTrigger TimeDeltaTrigger FileTrigger FileDeleteTrigger DirectoryFileDeleteTrigger
        """
    },
    "other dags": {
        "operators.external_task": """
            ExternalTaskSensor ExternalTaskMarker ExternalDagLink WorkflowTrigger DagStateTrigger
            AirflowExternalTaskSensorException DuplicateStateError ExternalDagNotFoundError=ExternalNotFoundError
            ExternalDagDeletedError=ExternalNotFoundError ExternalTaskNotFoundError=ExternalNotFoundError
            ExternalTaskGroupNotFoundError=ExternalNotFoundError ExternalTaskFailedError=ExternalFailedError
            ExternalTaskGroupFailedError=ExternalFailedError ExternalDagFailedError=ExternalFailedError
        """
    },
    "approvals": {
        "operators.approvals": """
            HITLOperator ApprovalOperator HITLBranchOperator HITLEntryOperator request_input HITLTriggerEventError
            HITLTimeoutError HITLRejectException
        """
    },
}
# These are found by name alone, in whichever modules Airflow has them.
BY_NAME = {
    "compat.sessions": """
        NEW_SESSION create_session provide_session DagModel get_last_dagrun initdb upgradedb=initdb
        resetdb=initdb
    """,
    "compat.constants": """
        DB_SAFE_MAXIMUM DB_SAFE_MINIMUM DEFAULT_EMAIL_ON_FAILURE DEFAULT_EMAIL_ON_RETRY DEFAULT_EXECUTOR DEFAULT_OWNER
        DEFAULT_IGNORE_FIRST_DEPENDS_ON_PAST DEFAULT_POOL_NAME DEFAULT_POOL_SLOTS DEFAULT_PRIORITY_WEIGHT DEFAULT_QUEUE
        DEFAULT_RETRIES DEFAULT_RETRY_DELAY DEFAULT_TASK_EXECUTION_TIMEOUT DEFAULT_TRIGGER_RULE DEFAULT_WEIGHT_RULE
        DEFAULT_WAIT_FOR_PAST_DEPENDS_BEFORE_SKIPPING ID_LEN KNOWN_CONTEXT_KEYS MAX_XCOM_SIZE TAG_MAX_LEN XCOM_RUN_ID
        AIRFLOW_VAR_NAME_FORMAT_MAPPING DEFAULT_FORMAT_PREFIX ENV_VAR_FORMAT_PREFIX PY36 PY37 PY38 PY39 PY310 PY311
    """,
    "compat.open_blocks": "DagContext TaskGroupContext",
    "compat.helpers": """
        as_flattened_list as_tuple at_most_one get_email_address_list get_host_ip_address get_random_string is_container
        mkdirs reduce_in_chunks utc_epoch AirflowParsingContext=ParsingContext
    """,
    "compat.utilities": "KeywordParameters execute_in_subprocess make_kwargs_callable validate_group_key=validate_key",
    "compat.variants": """
        bash_task branch_external_python_task branch_task branch_virtualenv_task external_python_task python_task run_if
        sensor_task short_circuit_task skip_if virtualenv_task
    """,
    "bundles.loading.dagbag": "BundleDagBag=DagBag FileLoadStat",
    "operators.decorators": "setup_task=setup teardown_task=teardown TaskDecoratorCollection=TaskDecorator",
    "operators.external_task": "ExternalTaskSensorLink=ExternalDagLink",
    "sdk.bases.operator": "OperatorPartial=PartialOperator",
    "sdk.context.asset_events": """
        InletEventsAccessors=InletEvents OutletEventAccessor=OutletEvent OutletEventAccessors=OutletEvents
    """,
    "sdk.definitions.setup_teardown": "ContextWrapper=SetupList context_wrapper=SetupList",
    "sdk.definitions.xcom_arg": "ConcatXComArg=Concatenated MapXComArg=Mapped ZipXComArg=Zipped",
    "sdk.secrets.variables": "VariableAccessor",
    "sdk.timezone": "local_timezone=default_timezone",
    "timetables": "BaseTimetable=Timetable",
    "(abc)": "BaseOperatorMeta=ABCMeta",
    "(subprocess)": "PIPE STDOUT",
}
# Here Airflow has something else under a name that Rayflow has too.
NAMESAKES = re.compile(
    r"airflow\.(models\.(Callback|DeadlineAlert|(asset|callback|deadline_alert)\..*)|(state|executors|policies)\..*"
    r"|sdk\.execution_time\.task_runner\.parse|serialization\.serializers\..*)"
)

SDK = """
    dag 3, decorators, operator, edges, groups, params, xcom, context, parsing, runs, variables, connections, assets,
    notifier, conf, states, version, timetables, branch bases, asset decorator, sensor bases, deadlines, retries,
    state stores, object storage, resumable jobs
"""
STANDARD = "providers.standard.operators"


def _old_and_new(package: str, modules: str) -> str:
    """Name modules both in Airflow 2's core and in the standard provider, to which Airflow 3 moved them."""
    return " ".join(f"{package}.{name} providers.standard.{package}.{name}" for name in modules.split())


# The modules under `airflow`, and the groups that each has.
MODULES = {
    "": "dag 2, assets, xcom, version, exceptions",
    "sdk": SDK,
    "providers.common.compat.sdk": f"""
        {SDK}, exceptions, decorator bases, secrets, plugins, helpers, link values, stats, hook lineage, not set,
        listeners, xcom backends, version checks
    """,
    "providers.common.compat.lineage.hook sdk.lineage lineage.hook": "hook lineage",
    "providers_manager sdk.providers_manager_runtime": "providers",
    "sdk.bases.resumablejobmixin": "resumable jobs",
    "sdk.execution_time.xcom": "link values",
    "stats sdk.observability.stats": "stats",
    "utils.module_loading sdk.module_loading sdk._shared.module_loading": "modules",
    "utils.helpers utils.strings utils.process_utils utils.hashlib_wrapper utils.platform": "utilities",
    "utils.deprecation_tools": "utilities",
    "security.kerberos": "kerberos",
    "utils.yaml sdk.yaml": "yaml",
    "utils.python_virtualenv providers.standard.utils.python_virtualenv": "scripts",
    "timetables._cron": "cron mixin",
    "lineage lineage.entities": "lineage entities",
    "api.common.trigger_dag api.common.experimental.trigger_dag": "trigger function",
    "api.client api.client.local_client": "local client",
    "models": "dag 2, operator, params, xcom, runs, variables, connections, dagbag, branch bases",
    "models.dag": "dag 2, runs, operator, exceptions",
    "sdk.definitions.dag": "dag 3",
    "decorators": "dag 2, decorators",
    "decorators.python sdk.definitions.decorators": "decorators",
    "decorators.base sdk.bases.decorator utils.operator_helpers": "decorator bases, context",
    "models.baseoperator models.baseoperatorlink models.mappedoperator models.operator": "operator, edges",
    "sdk.bases.operator sdk.bases.operatorlink sdk.definitions.mappedoperator": "operator, edges",
    "utils.edgemodifier sdk.definitions.edges": "edges",
    "utils.task_group sdk.definitions.taskgroup": "groups",
    "models.param sdk.definitions.param": "params",
    "models.xcom models.xcom_arg utils.xcom utils.template sdk.definitions.xcom_arg sdk.definitions.template": "xcom",
    "utils.context sdk.definitions.context sdk.execution_time.context": "context, parsing",
    "utils.dag_parsing_context": "parsing",
    "models.taskinstance models.taskinstancekey models.dagrun sdk.execution_time.task_runner": "runs, context",
    "sdk.types": "runs, operator",
    "models.variable sdk.definitions.variable": "variables",
    "models.connection hooks.base hooks.base_hook sdk.bases.hook sdk.definitions.connection": "connections",
    "datasets datasets.metadata models.dataset sdk.definitions.asset sdk.definitions.asset.metadata": "assets",
    "timetables.assets timetables.datasets timetables.simple sdk.definitions.timetables.assets": "assets",
    "providers.common.compat.assets": "assets",
    "sdk.definitions.asset.decorators": "asset decorator",
    "sensors sensors.base sensors.base_sensor_operator sdk.bases.sensor": "sensor bases",
    "triggers.base sdk.bases.trigger": "trigger bases",
    "sdk.definitions.deadline sdk.definitions.callback": "deadlines",
    "sdk.definitions.retry_policy": "retries",
    "task.priority_strategy": "weights",
    "sdk.execution_time.context": "state stores",
    "io.path sdk.io sdk.io.path": "object storage",
    "notifications.basenotifier sdk.bases.notifier": "notifier",
    "sdk.log utils.log.secrets_masker sdk.execution_time.secrets_masker sdk._shared.secrets_masker": "secrets",
    "secrets secrets.base_secrets secrets.local_filesystem secrets.environment_variables": "secrets backends",
    "secrets.metastore sdk.bases.secrets_backend": "secrets backends",
    "sdk.bases.xcom sdk.execution_time.xcom": "xcom backends",
    "models.xcom": "xcom backends 2",
    "utils.json": "xcom json",
    "observability.metrics.stats_utils": "stats factory",
    "sdk.definitions.asset datasets": "asset schemes",
    "policies": "policies",
    "listeners sdk.listener sdk._shared.listeners": "listeners",
    "configuration sdk.configuration": "conf, conf module, exceptions",
    "providers.standard.version_compat providers.common.compat.version_compat": "version checks",
    "models.taskmixin models.abstractoperator": "nodes",
    "compat.functools typing_compat": "backports",
    "utils.file": "files",
    "utils.net": "host",
    "utils.dag_cycle_tester": "cycles",
    "hooks.subprocess hooks.filesystem": "hooks",
    "providers.standard.hooks.subprocess providers.standard.hooks.filesystem": "hooks",
    "utils.state utils.trigger_rule utils.weight_rule task.trigger_rule task.weight_rule": "states",
    "utils.types sdk.definitions._internal.types": "states, not set",
    "version": "version module",
    "exceptions sdk.exceptions": "exceptions",
    "timetables.base timetables.interval timetables.trigger timetables.events timetables.simple": "timetables",
    "sdk.definitions.timetables.interval sdk.definitions.timetables.trigger": "timetables",
    "utils.timezone sdk.timezone providers.common.compat.sdk.timezone": "timezone",
    "utils.dates": "dates",
    "macros sdk.macros sdk.execution_time.macros": "macros",
    "utils.log.logging_mixin": "logging",
    "plugins_manager sdk.plugins_manager": "plugins",
    "utils.helpers utils.decorators utils.timeout sdk.execution_time.timeout": "helpers, edges",
    "settings": "settings",
    "models.dagbag dag_processing.dagbag": "dagbag",
    "utils.email": "send email",
    # Airflow 1 had the common operators in this package itself.
    "operators": "operator, bash, python, empty",
    "operators.email operators.email_operator": "email",
    # Editors complete an import from any module that has the name, also one that only imports it.
    f"operators.bash operators.bash_operator {STANDARD}.bash": "bash, operator, exceptions",
    f"operators.empty operators.dummy operators.dummy_operator {STANDARD}.empty": "empty, operator",
    f"operators.python operators.python_operator {STANDARD}.python": "python, operator, exceptions, branch bases",
    f"operators.branch operators.branch_operator models.skipmixin {STANDARD}.branch": "branch bases",
    "providers.standard.utils.skipmixin sdk.bases.branch sdk.bases.skipmixin": "branch bases",
    f"operators.latest_only operators.latest_only_operator {STANDARD}.latest_only": "branches",
    f"operators.datetime operators.weekday {STANDARD}.datetime {STANDARD}.weekday": "branches",
    "utils.weekday providers.standard.utils.weekday": "branches",
    f"operators.trigger_dagrun operators.dagrun_operator {STANDARD}.trigger_dagrun": "trigger",
    _old_and_new("sensors", "python bash filesystem"): "sensors, sensor bases",
    _old_and_new("sensors", "date_time time time_delta weekday"): "time sensors",
    "sensors.time_sensor sensors.time_delta_sensor sensors.date_time_sensor": "time sensors",
    "sensors.python_sensor sensors.bash_sensor decorators.sensor providers.standard.decorators.sensor": "sensors",
    _old_and_new("triggers", "temporal file"): "triggers",
    _old_and_new("sensors", "external_task") + " sensors.external_task_sensor": "other dags",
    _old_and_new("triggers", "external_task"): "other dags",
    "contrib.sensors.file_sensor contrib.sensors.python_sensor contrib.sensors.bash_sensor": "sensors",
    "operators.sensors": "sensor bases, time sensors, other dags",
    f"{STANDARD}.hitl": "approvals",
    "providers.standard.exceptions": "other dags, approvals",
    # Packages that hold nothing but providers.
    "providers.apache providers.cncf providers.microsoft providers.dbt providers.atlassian": "",
}


Place = tuple[str, str]


def _places(group: dict[str, str]) -> dict[str, Place]:
    return {
        name.partition("=")[0]: (ours.strip("()") if ours[0] == "(" else f"rayflow.{ours}", name.rpartition("=")[2])
        for ours, listed in group.items()
        for name in listed.split()
    }


def _build() -> dict[str, dict[str, Place]]:
    table: dict[str, dict[str, Place]] = defaultdict(dict)
    for modules, groups in MODULES.items():
        names: dict[str, Place] = {}
        for group in filter(None, map(str.strip, groups.split(","))):
            names |= _places(GROUPS[group])
        for module in [f"airflow.{name}" for name in modules.split()] or ["airflow"]:
            table[module] |= names
            while module := module.rpartition(".")[0]:
                table.setdefault(module, {})
    return dict(table)


# For each module, its names: where each is in Rayflow, and as what.
NAMES = _build()


@cache
def _every_name() -> dict[str, Place]:
    """Of two under one name, the earlier counts."""
    return {name: place for group in [BY_NAME, *reversed(GROUPS.values())] for name, place in _places(group).items()}


def ours_named(module: str, name: str) -> Place | None:
    """Return Rayflow's object for a name that Airflow's module has, whether it defines the name or only imports it."""
    return None if NAMESAKES.fullmatch(f"{module}.{name}") else _every_name().get(name)

"""The arguments that a task instance was given, still encoded. Secrets are masked unless a user may read them."""

from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace

import msgspec
from msgspec.structs import replace

from rayflow.model.access import Right, User
from rayflow.model.protocol.inputs import Argument, AttemptInputs, Pulled, RecordedInputs, digest_of
from rayflow.model.protocol.work import RunInfo
from rayflow.model.value_tags import TAG
from rayflow.operations.lookups import find_instance, find_run
from rayflow.operations.secrets import confs, run_environments
from rayflow.operations.secrets.data_keys import shared_keyring
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.operations.xcoms.values import shown
from rayflow.storage.files import Storage
from rayflow.storage.spills import unspilled
from rayflow.store.db.database import Database
from rayflow.store.definitions import versions
from rayflow.store.runs import children, inputs, xcoms

NOT_RECORDED = "it cannot be pickled, or is an object of over 16 MiB that no task returned"


def read_inputs(
    database: Database,
    storage: Storage,
    secrets: SecretsStore,
    user: User,
    task: tuple[str, str, str],
    indexes: Sequence[int],
    *,
    reveal: bool,
) -> Iterator[AttemptInputs]:
    """Yield the inputs of some instances of a task, which is named by its DAG's id, its run's and its own.

    With `reveal`, secrets are left unmasked if the user may read them.
    """
    keyring, is_unmasked = shared_keyring(database, secrets), reveal and user.has(Right.READ_SECRETS)
    dag_id, run_id, task_id = task
    with database.read() as conn:
        run = find_run(conn, dag_id, run_id)
        attempts = inputs.latest_attempts(conn, run.id, task_id, indexes)
        unstarted = {index: find_instance(conn, *task, index) for index in indexes if index not in attempts}
        functions = children.functions_of(conn, run.id, task_id, indexes)
        version_ids = {run.version_id, *(one.version_id for one in attempts.values() if one.version_id)}
        headers = {version_id: versions.get_spec(conn, version_id).header for version_id in version_ids}

    def opened(key: str | None, stored: str) -> str:
        text = unspilled(storage, stored)
        return keyring.open(text).text if is_unmasked else shown(key, text)

    info = replace(
        msgspec.convert(SimpleNamespace(**run._asdict()), RunInfo, from_attributes=True),
        conf=keyring.open(run.conf).text if is_unmasked else msgspec.json.encode(confs.shown(run.conf)).decode(),
        resumed_from=None,
    )
    env_names = sorted(run_environments.unseal(secrets, run.env)) if is_unmasked else []
    for index in indexes:
        attempt, arguments = attempts.get(index), None
        if attempt and attempt.inputs:
            recorded = msgspec.json.decode(unspilled(storage, attempt.inputs), type=RecordedInputs)
            arguments = {key: _argument(database, run.id, key, one, opened) for key, one in recorded.items()}
        header = headers[(attempt.version_id if attempt else None) or run.version_id]
        snapshot_id = attempt.snapshot_id if attempt else run.snapshot_id
        route = opened(None, functions[index]) if index in functions else None
        yield AttemptInputs(
            run=replace(info, snapshot_id=snapshot_id, file=header.file, is_resumable=header.is_resumable),
            map_index=index,
            try_number=attempt.try_number if attempt else max(unstarted[index].try_number, 1),
            arguments=arguments,
            env_names=env_names,
            child_function=route if route and TAG not in route else None,
        )


def _argument(
    database: Database, run: int, name: str, recorded: str | Pulled | None, opened: Callable[[str | None, str], str]
) -> Argument:
    if recorded is None:
        return Argument(problem=NOT_RECORDED)
    if isinstance(recorded, str):
        return Argument([opened(name, recorded)])
    if (texts := recorded.texts) is None:
        pages = xcoms.value_pages(database, run, recorded.task_id, recorded.key, recorded.map_index)
        if digest_of(texts := [text for page in pages for text in page.values()]) != recorded.digest:
            problem = f"the task {recorded.task_id!r} has been cleared or edited since, and no longer has that value"
            return Argument(problem=problem, is_replaced=True)
    return Argument([opened(recorded.key, text) for text in texts], is_list=recorded.map_index is None)

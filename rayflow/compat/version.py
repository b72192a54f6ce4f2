"""The release that Airflow claims to be."""

from rayflow.sdk.definitions import definition_context
from rayflow.sdk.runtime import running

# The release whose interfaces Rayflow follows. Provider packages choose their code paths by it.
FOLLOWED, LAST_OF_2 = "3.3.2", "2.11.2"
AIRFLOW_V_3_0_PLUS = AIRFLOW_V_3_1_PLUS = AIRFLOW_V_3_1_3_PLUS = AIRFLOW_V_3_2_PLUS = AIRFLOW_V_3_3_PLUS = True
AIRFLOW_V_3_4_PLUS = False
# These read their users' files by the rules of the release that they see.
FACTORIES = ("dagfactory", "gusty")


def get_base_airflow_version_tuple() -> tuple[int, ...]:
    return tuple(map(int, FOLLOWED.split(".")))


def _is_read_as_2() -> bool:
    if loading := definition_context.loading or definition_context.ambient:
        return loading.reading().airflow_version == 2
    return bool(running) and running[-1].dag.airflow_version == 2


def __getattr__(name: str) -> str:
    """Give a bundle's own code the release that it is read as.

    Other libraries always see Airflow 3, since what they do for Airflow 2 needs its database.
    """
    if name != "AIRFLOW_VERSION":
        raise AttributeError(name)
    frames = (frame.f_globals for frame in definition_context.author_frames())
    asker = next((one for one in frames if not one.get("__name__", "").startswith("importlib")), {})
    is_authors = definition_context.AIRFLOW_3_MARK in asker or asker.get("__name__", "").split(".")[0] in FACTORIES
    return LAST_OF_2 if is_authors and _is_read_as_2() else FOLLOWED

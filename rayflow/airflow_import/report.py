"""What an import has done or would do."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

MOST_NAMED = 200
# It is given a line about how far the work has come, and whether that step is over.
Progress = Callable[[str, bool], None]


class Finding(StrEnum):
    """Something that people have to know, worded as the heading over its cases."""

    SILENT = (
        "WARNING: Airflow's scheduler counts as not running, though it never said that it stopped. "
        "A copy of a running Airflow's database looks the same, and needs --airflow-is-running:"
    )
    IN_BOTH = "WARNING: Airflow and Rayflow both schedule these DAGs. Pause each in one of them:"
    RAN_IN_BOTH = "These runs are left out, since Rayflow has a run of its own with that id or logical date:"
    CHANGED_IN_BOTH = "These runs have been changed both here and in Airflow, and stay as they are here:"
    UNFINISHED = "These runs are unfinished, and are left out until they have ended in Airflow or been marked there:"
    LOOPED = "These runs are left out, since they have loops, which Rayflow does not:"
    RENAMED = "These runs have other ids here, since theirs have characters that Rayflow does not allow:"
    UNREADABLE = "These could not be read whole. Pickled objects never are, and only their classes' names are kept:"
    NO_LOGS = "These tries have no log yet. A later import can add theirs from another folder:"
    REPLACED = "These have changed in Airflow since the last import, and get its values here:"
    KEPT = "These differ from Airflow's, and stay as they are here. To take Airflow's, delete them and import again:"
    NO_TEAM = "These are left out, since their teams do not exist here. Create those with `rayflow teams set`:"
    UNPAUSED = (
        "These DAGs are unpaused here and in Airflow, whose scheduler is not running. Pause them there before it is:"
    )
    PAUSED = "These DAGs were unpaused here, and are paused as they are in Airflow:"
    STILL_IN_AIRFLOW = "Airflow is scheduling these DAGs, so they are paused here. To move one, pause it there first:"
    NOT_FINISHED = "These DAGs are paused here, since they have scheduled runs that Airflow has not finished:"
    READY = "These DAGs are paused here, and Airflow does not schedule them. `rayflow dags unpause` moves one:"
    SETTING = "Mind these settings:"


@dataclass
class Cases:
    names: list[str] = field(default_factory=list)
    count: int = 0


@dataclass
class Report:
    airflow: str
    # By noun, what is new.
    taken: Counter[str] = field(default_factory=Counter)
    findings: dict[Finding, Cases] = field(default_factory=lambda: defaultdict(Cases))
    # Of a dry run: how many DAGs were compared, and by id how they differ.
    compared: int = 0
    differences: dict[str, list[str]] = field(default_factory=dict)

    def note(self, finding: Finding, name: str) -> None:
        cases = self.findings[finding]
        cases.count += 1
        if len(cases.names) < MOST_NAMED or finding is Finding.IN_BOTH:
            cases.names.append(name)

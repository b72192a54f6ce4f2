"""Turning a recording into the list of what a result depends on."""

from pathlib import Path

from rayflow.model.masking import is_sensitive
from rayflow.sdk import read_notes
from rayflow.sdk.cache.history import States
from rayflow.sdk.cache.inputs import READ_UNSEEN, Inputs
from rayflow.sdk.cache.state import outside_files, packages
from rayflow.sdk.cache.state.fingerprints import Fingerprint, Uncacheable
from rayflow.sdk.cache.state.project import Project
from rayflow.sdk.cache.tracing.recording import CONTEXT_VARIABLE, Recording
from rayflow.sdk.read_notes import CHILD_NOTES, Kind

LARGEST_SCRIPT = 2**20
SWEEPING = (Kind.PROJECT, Kind.ENVIRONMENT_NAMES)


def dependencies_of(recording: Recording, project: Project, inputs: Inputs, fingerprint: Fingerprint) -> States:
    """Return the state of each thing that the recorded task depends on.

    The particular ones come first, since the first that has changed is given as the reason for a miss.
    """
    if recording.problem:
        raise Uncacheable(recording.problem)
    if len(recording.reads) > outside_files.MOST_FILES:
        raise Uncacheable(f"it read more than {outside_files.MOST_FILES:,} files")
    environment = inputs.environment
    reads = {read: state for read, state in dict(recording.reads).items() if read[0] not in SWEEPING}
    unseen = recording.unseen
    has_read_all = unseen or (Kind.ENVIRONMENT_NAMES, "") in recording.reads
    for name in sorted(environment.given) if has_read_all else environment.read_unseen():
        reads[Kind.GIVEN_ENVIRONMENT, name] = None
    for name in sorted(name for name in read_notes.read_by_template if not is_sensitive(name)):
        reads[Kind.GIVEN_ENVIRONMENT, name] = None
    reads[Kind.ENVIRONMENT_NAMES, "" if has_read_all else READ_UNSEEN] = None
    if has_read_all:
        reads |= dict.fromkeys((Kind.ENVIRONMENT, name) for name in _context_variables(recording, project))
    if unseen:
        reads |= dict.fromkeys([(Kind.PROJECT, unseen), (Kind.INSTALLATION, unseen)])
    states: States = {}
    for (kind, name), state in reads.items():
        if kind is Kind.ENVIRONMENT and environment.is_from_request(name):
            continue  # Its request is in the key.
        is_incidental = kind is Kind.GIVEN_ENVIRONMENT and environment.is_incidental(name)
        is_of_python = kind is Kind.PACKAGE and name in packages.UNVERSIONED
        if not (is_incidental or is_of_python or recording.files.is_output(kind, name, state)):
            states[kind, name] = inputs.state(kind, name, fingerprint) if state is None else state
    return states


def _context_variables(recording: Recording, project: Project) -> list[str]:
    """Return the `AIRFLOW_CTX_*` variables that the result depends on.

    Every process is given its run's id and date, but they count only if a command or a script names them.
    """
    names = set(recording.context_variables)
    for kind, name in list(recording.reads):
        path = f"{project.root}/{name}"
        if kind is Kind.FILE and 0 < (outside_files.size_of_file(path) or 0) < LARGEST_SCRIPT:
            names.update(CONTEXT_VARIABLE.findall(Path(path).read_text(errors="replace")))
    return sorted(names - {CHILD_NOTES})

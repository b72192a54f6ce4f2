"""`rayflow doctor`."""

from typer import Exit

from rayflow.cli.options import Format, Output
from rayflow.cli.output import plain, say, show
from rayflow.settings import settings


def doctor(output: Output = Format.TABLE) -> None:
    """Check the installation and its cluster, and say what to mend. Exits with 1 if there is a problem."""
    from rayflow.doctor.main import examine

    found = []
    for finding in examine(settings()):
        found.append(finding)
        if output is Format.TABLE:
            print(f"{finding.verdict:8} {plain(finding.subject)}: {plain(finding.text)}", flush=True)
    if output is Format.JSON:
        show(found, output, ())
    problems = sum(finding.verdict == "problem" for finding in found)
    say(f"\nProblems to mend: {problems}." if problems else "\nNo problem was found.", output)
    raise Exit(1 if problems else 0)

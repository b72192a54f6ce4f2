"""`rayflow db clean`."""

from datetime import datetime
from typing import Annotated, cast

from typer import Option

from rayflow.cli.options import Yes, read_date
from rayflow.cli.output import confirm
from rayflow.model.phrases import counted
from rayflow.settings import settings


def clean(
    before: Annotated[str, Option("--clean-before-timestamp", metavar="DATE", help="Runs that ended before this go.")],
    dag_ids: Annotated[str, Option("--dag-ids", help="Only the runs of these, separated by commas.")] = "",
    dry_run: Annotated[bool, Option("--dry-run", help="Count, and change nothing.")] = False,
    yes: Yes = False,
    skip_archive: Annotated[bool, Option("--skip-archive", help="Nothing is archived either way.")] = False,
) -> None:
    """Delete old history, and then the logs, values, checkpoints and code that nothing refers to."""
    from rayflow.operations.maintenance.history import HistoryCleaner
    from rayflow.operations.maintenance.storage_gc import StorageCollector
    from rayflow.operations.runs.triggering import in_utc
    from rayflow.operations.transactions import open_database

    moment, database = in_utc(cast(datetime, read_date(before))), open_database(settings())
    names = [name.strip() for name in dag_ids.split(",") if name.strip()]
    cleaner = HistoryCleaner(database)
    if dry_run or not yes:
        runs = counted(cleaner.count_runs(moment, names), "run")
        print(f"{runs} would be deleted, with their logs, values and checkpoints.")
    if not dry_run:
        if not yes:
            confirm("Delete them for good?")
        counts = {"dag_run": cleaner.delete_runs(moment, names)}
        if not names:
            counts |= cleaner.delete_records(moment)
        for table, rows in counts.items():
            print(f"{table}: {counted(rows, 'row')} deleted")
    # Cache entries belong to no DAG.
    cache_before = None if names else moment
    for collected in StorageCollector(database, settings(), dry_run=dry_run).collect(cache_before):
        result = "unused already" if dry_run else "removed"
        print(f"{collected.folder}: {counted(collected.files, 'file')} {result}, {collected.bytes / 2**20:,.1f} MiB")

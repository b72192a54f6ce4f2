"""A throwaway Postgres server, from the installed server programs."""

import contextlib
import itertools
import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import psycopg2

NO_POSTGRES = "Postgres's server programs (initdb, pg_ctl) are not installed, so tests run on SQLite alone"


def find_programs():
    """The folder that holds initdb, or None."""
    if found := shutil.which("initdb"):
        return Path(found).resolve().parent
    return next((path.parent for path in sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)), None)


class Postgres:
    """Listens on a Unix socket only."""

    def __init__(self, folder, durable):
        self.folder = folder
        self.options = f"-k {folder} -c listen_addresses= -c max_connections=200"
        if not durable:
            # Autovacuum would keep visiting the hundreds of databases that tests have finished with.
            self.options += " -c fsync=off -c autovacuum=off"
        self._numbers = itertools.count()
        self._as_user = {}
        if os.geteuid() == 0:  # Postgres refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            self._as_user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def run(self, program, *arguments):
        command = [find_programs() / program, "-D", self.folder / "data", *arguments]
        subprocess.run(command, check=True, cwd=self.folder, stdout=subprocess.DEVNULL, **self._as_user)

    def start(self):
        self.run("pg_ctl", "start", "--wait", "-l", self.folder / "log", "-o", self.options)

    def stop(self):
        self.run("pg_ctl", "stop", "--wait", "-m", "immediate")

    def execute(self, statement):
        """Return the first value of the statement's result, if it has one."""
        with contextlib.closing(psycopg2.connect(host=self.folder, user="rayflow", dbname="postgres")) as connection:
            connection.autocommit = True
            (cursor := connection.cursor()).execute(statement)
            return cursor.fetchone()[0] if cursor.description else None

    def new_database(self, like=None):
        """Create an empty database, or a copy of the one at the URL `like`, and return its URL."""
        name = f"rayflow_{next(self._numbers)}"
        template = urlsplit(like).path[1:] if like else "template1"
        # From release 15 on, the default copies through the write-ahead log, at twice the cost.
        strategy = "STRATEGY FILE_COPY" if int(self.execute("SHOW server_version_num")) >= 150000 else ""
        self.execute(f"CREATE DATABASE {name} TEMPLATE {template} {strategy}")
        return f"postgresql://rayflow@/{name}?host={self.folder}"


@contextlib.contextmanager
def throwaway_postgres(durable=False, standby_of=None):
    with tempfile.TemporaryDirectory(prefix="rayflow-pg-") as folder:
        server = Postgres(Path(folder), durable)
        if standby_of:
            source = ("-h", standby_of.folder, "-U", "rayflow")
            server.run("pg_basebackup", *source, "--write-recovery-conf", "--checkpoint=fast", "--no-sync")
        else:
            server.run("initdb", "-U", "rayflow", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync")
        server.start()
        try:
            yield server
        finally:
            server.stop()

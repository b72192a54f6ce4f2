"""A project in a folder of its own, whose scripts are run as their author would run them."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.deployment import PASSWORD

# Packages that a server has, under names that the tests' projects have too.
INSTALLED = Path(__file__).parent / "installed"
WITH_INSTALLED = {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(INSTALLED)]))}
HEAD = """
import json, os, subprocess, sys
from pathlib import Path
from rayflow import *
from rayflow import Client

def show(**facts):
    print(json.dumps(facts, default=str))

def python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, text=True, stdout=subprocess.PIPE).stdout.strip()
"""


class Project:
    def __init__(self, root, files=None):
        self.root = root
        self.write({"pyproject.toml": "[project]\nname = 'lab'\n"} | (files or {}))

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(textwrap.dedent(text))

    def contents(self):
        files = (path for path in self.root.rglob("*") if path.is_file() and ".git" not in path.parts)
        return {str(path.relative_to(self.root)): path.read_bytes() for path in files}

    def git(self, *arguments):
        identity = ("-c", "user.name=A", "-c", "user.email=a@example.org")
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.root, text=True).strip()

    def python(self, rayflow, *arguments, **variables):
        own = {"RAYFLOW_URL": rayflow.url, "RAYFLOW_PASSWORD": PASSWORD, "RAYFLOW_HOME": f"{self.root}-home"}
        environ = os.environ | own | {"PYTHONDONTWRITEBYTECODE": "1"} | variables
        done = subprocess.run([sys.executable, *arguments], cwd=self.root, env=environ, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def script(self, rayflow, source, name="submit.py", **variables):
        """Return what it gave to `show`."""
        self.write({name: HEAD + textwrap.dedent(source)})
        return json.loads(self.python(rayflow, name, **variables).splitlines()[-1])

"""Warnings about settings that have no effect."""

import os
from difflib import get_close_matches

from rayflow.settings.schema import known_names
from rayflow.settings.sources import from_toml, from_variables

# Those of earlier releases, each with why it is gone.
REMOVED = {"ray.restart_after_hosts": "the scheduler no longer grows with the workers that have ended"}


def likely_typos() -> list[str]:
    """List warnings about settings that are nearly known or were removed. Any other key may be meant for DAG code."""
    known = {".".join(name) for name in known_names()} | {"webserver.base_url"}
    given = {".".join(name) for name in from_toml(os.environ) | from_variables(os.environ, "RAYFLOW__")}
    guesses = ((key, get_close_matches(key, known, 1, 0.9)) for key in sorted(given - known))
    typos = [f"There is no setting {key}. Did you mean {guess[0]}?" for key, guess in guesses if guess]
    return typos + [f"The setting {key} is gone, since {REMOVED[key]}. Remove it." for key in given & REMOVED.keys()]

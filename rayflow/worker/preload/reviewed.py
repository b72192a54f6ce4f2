"""Packages and modules whose source has been read, and whose effects on import make no difference to a task."""

_NUMERICAL = ("fsspec", "numpy", "scipy", "sympy", "torch")

NOTES_ITS_START = (*_NUMERICAL, "ray")
# PyTorch and many others import tqdm, which keeps only the variables that are named after it.
LISTS_THE_ENVIRONMENT = (*_NUMERICAL, "ray", "tqdm.utils")
# Not Ray, which names each function that it defines with a random id that must differ between jobs.
USES_RANDOMNESS = (
    *_NUMERICAL,
    "mlflow.telemetry",  # The id in its usage reports.
    "multiprocess.process",  # Its key, which each fork draws again. Hugging Face's datasets imports it.
    "opentelemetry.context",  # The names of its context's keys.
    "transformers.utils.hub",  # The id in its user agent.
)
ASKS_FOR_ITS_FOLDER = (
    "multiprocess.process",  # To find a main script that was named by a relative path.
    "rich",  # To find the files of a traceback.
    "torch._dynamo.config",  # Where the compiler's debugging output goes.
    "torch._inductor.config",  # Where it looks for a toolkit that was not named.
    "transformers.utils.auto_docstring",  # Where its own developers have its source.
)
# filelock tries out hard links in a folder that it removes.
MAKES_TEMPORARY_FILES = (*_NUMERICAL, "filelock")


def is_among(module: str, reviewed: tuple[str, ...]) -> bool:
    return any(f"{module}.".startswith(f"{name}.") for name in reviewed)

"""Showing how far a run is, in a terminal or a notebook."""

from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from rayflow.model.states import FINISHED, RunState

MOST_LINES = 10


def describe(dag_id: str, state: RunState, tasks: dict[str, dict[str, int]], seconds: float) -> str:
    """Describe a run's progress. `tasks` counts each task's instances by state."""
    under_way = {task: counts for task, counts in tasks.items() if counts.keys() - FINISHED - {"none"}}
    done = sum(counts.keys() <= FINISHED for counts in tasks.values())
    lines = [f"  {task}: " + ", ".join(f"{n} {s}" for s, n in counts.items()) for task, counts in under_way.items()]
    return "\n".join([f"{dag_id}: {state}, {done} of {len(tasks)} tasks, {seconds:.0f} s", *lines[:MOST_LINES]])


class Display:
    """Text that replaces itself, and is gone in the end."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._cell_output: Any = None
        self.is_watched = self._console.is_terminal or self._console.is_jupyter

    def show(self, text: str) -> None:
        if not self._console.is_jupyter:
            self._live.start()
            self._live.update(Text(text), refresh=True)
        elif self._cell_output:
            self._cell_output.update({"text/plain": text}, raw=True)
        else:  # Rich would need ipywidgets, which many notebooks lack.
            from IPython.display import display

            self._cell_output = display({"text/plain": text}, raw=True, display_id=True)  # type: ignore[no-untyped-call]

    def close(self) -> None:
        self._live.stop()
        if self._cell_output:
            self.show("")

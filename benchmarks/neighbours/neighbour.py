"""What one user does while the canary runs."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Neighbour:
    # With a place for the size, such as "Clears a map of {:,}".
    title: str
    # Given the deployment and a size. It checks its own result, and may return a remark for the table.
    act: Callable
    # The usual size, and ten times that if it is within the stated limits.
    sizes: tuple
    # As `Deployment` takes them.
    settings: dict = field(default_factory=dict)
    # Gives further variables for the installation, just before it starts.
    environ: Callable = dict

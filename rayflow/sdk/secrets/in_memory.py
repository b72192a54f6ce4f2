"""The runtime of a test suite or a script, whose Variables last as long as its process."""

from rayflow.model.protocol.work import ConnectionRecord


class InMemoryRuntime:
    def __init__(self) -> None:
        self.variables: dict[str, str] = {}

    def get_variable(self, key: str) -> str | None:
        return self.variables.get(key)

    def set_variable(self, key: str, value: str, description: str | None) -> None:
        self.variables[key] = value

    def delete_variable(self, key: str) -> None:
        self.variables.pop(key, None)

    def get_connection(self, conn_id: str) -> ConnectionRecord | None:
        return None

    def hide(self, secret: str) -> None:
        """Do nothing, since no log is kept."""

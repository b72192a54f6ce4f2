"""What the routes work with."""

from typing import Annotated

from fastapi import Depends, Request

from rayflow.operations.auth import task_tokens
from rayflow.operations.runs.run_waiter import RunWaiter
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.operations.transactions import Database
from rayflow.operations.xcoms.access import ValueAccess
from rayflow.settings import Settings
from rayflow.storage.files import Storage


class Services:
    def __init__(self, settings: Settings, database: Database) -> None:
        self.settings = settings
        self.database = database
        self.storage = Storage(settings.storage_url)
        self.secrets_store = SecretsStore(database, settings)
        self.values = ValueAccess(settings, database, self.secrets_store)
        self.run_waiter = RunWaiter(database)
        self.task_tokens = task_tokens.TaskTokens(database)


# A coroutine, since FastAPI would hand a plain function to a thread.
async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


ServicesDep = Annotated[Services, Depends(_services)]


async def _secrets(services: ServicesDep, request: Request) -> SecretsStore:
    return services.secrets_store.within(request.auth.reach)


# The Variables and Connections that the caller may reach.
Secrets = Annotated[SecretsStore, Depends(_secrets)]

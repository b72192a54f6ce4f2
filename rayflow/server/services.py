"""What the routes work with."""

from typing import Annotated

from fastapi import Depends, Request

from rayflow.model.access import Right, User
from rayflow.operations.secrets.data_keys import standing_keyring
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.server.run_waiter import RunEndings
from rayflow.settings import Settings
from rayflow.storage.files import Storage
from rayflow.storage.sealed_values import MaskedStorage, SealingStorage
from rayflow.store.db.database import Database
from rayflow.store.db.installation import get_installation


class Services:
    def __init__(self, settings: Settings, database: Database) -> None:
        self.settings = settings
        self.database = database
        self.storage = Storage(settings.storage_url)
        self.secrets_store = SecretsStore(database, settings)
        self.masked_storage = MaskedStorage(settings.storage_url)
        self.endings = RunEndings(database)
        with database.read() as conn:
            self.signing_key = get_installation(conn).signing_key

    def whole_storage(self) -> SealingStorage:
        return SealingStorage(self.settings.storage_url, standing_keyring(self.database, self.secrets_store))

    def storage_for(self, user: User) -> Storage:
        """For files, which cannot be masked."""
        return self.whole_storage() if user.has(Right.READ_SECRETS) else self.masked_storage


# A coroutine, since FastAPI would hand a plain function to a thread.
async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Context = Annotated[Services, Depends(_services)]

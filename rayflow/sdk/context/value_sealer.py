"""What an attempt is handed and hands on. Secrets travel sealed, and trigger input stays marked as such."""

import json
import sys
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

from msgspec.structs import replace

from rayflow.model.envelopes import is_envelope
from rayflow.model.masking import Masker, secrets_in
from rayflow.model.params import is_password
from rayflow.model.protocol.deferral import Deferral
from rayflow.model.protocol.work import Order, Outcome, Pushed
from rayflow.sdk.runtime import TaskRuntime, current_runtime
from rayflow.sdk.secrets.masking import hide_all
from rayflow.storage.spills import unspilled

if TYPE_CHECKING:
    from rayflow.sdk.context.trigger_input import TriggerInput

# A name that is masked stays so, and so a secret as ordinary as "train" or "postgres" is left in it.
SHORTEST_WORD_IN_NAMES = 16


class Custody:
    def __init__(self, runtime: TaskRuntime, trigger_input: "TriggerInput") -> None:
        self._runtime, self.trigger_input = runtime, trigger_input

    def receive(self, text: str) -> str:
        """The whole of a stored text. Its secrets are masked from now on."""
        if not is_envelope(text := unspilled(self._runtime.storage, text)):
            return text
        whole, envelope, secrets = self._runtime.storage.disclose(text)
        hide_all(secrets, self._runtime)
        if envelope.origin:
            self.trigger_input.received[whole] = envelope.origin
        return whole

    def peek(self, text: str) -> str:
        """As `receive`, for Rayflow's own use, which does not count as the task's."""
        return self._runtime.storage.keyring.open(unspilled(self._runtime.storage, text)).text

    def hand_on(self, text: str, name: str | None = None) -> str:
        """The text to store for JSON that this attempt has made."""
        storage = self._runtime.storage
        stored = storage.enclose(text, name, self.trigger_input.origin())
        if stored is not text:
            hide_all(storage.disclose(stored).secrets, self._runtime)
        return stored

    def hand_on_value(self, value: Pushed) -> Pushed:
        data = self.hand_on(value.data, value.key)
        return value if data is value.data else Pushed(value.key, data, value.length)

    def get_variable(self, key: str) -> str | None:
        text, origin = self._runtime.get_variable_with_origin(key) or (None, None)
        if origin:
            self.trigger_input.received[json.dumps(text)] = origin
        return text

    def set_variable(self, key: str, value: str, description: str | None) -> None:
        self._runtime.set_variable(key, value, description, self.trigger_input.origin())

    def shown_name(self, name: str) -> str:
        """For a metric's name. Names that differ only in their secrets stay apart."""
        if not (isinstance(name, str) and (seen := self._runtime.storage.masker()).has_secrets):
            return name
        found = set[str]()
        seen.mask_seen(name, found)
        telling = [one for one in found if len(one) >= SHORTEST_WORD_IN_NAMES or not one.isalpha()]
        if not telling:
            return name
        return f"{Masker(telling).mask_seen(name)}~{zlib.crc32(name.encode(errors='replace')) & 0xFFFFFF:06x}"

    def begin(self, order: Order) -> None:
        """Take over what the attempt before a wait left."""
        for name, param in self.trigger_input.declared().items():
            if param.has_value:
                hide_all(secrets_in(param.value, "password" if is_password(param.schema) else name), self._runtime)
        if not (resumption := order.resumption):
            return
        if (fired := resumption.fired) and fired.event and resumption.is_question:
            self.trigger_input.note_answer(fired.event)
        elif fired and fired.event:
            fired = replace(fired, event=self.receive(fired.event))
        order.resumption = replace(resumption, kwargs=self.receive(resumption.kwargs), fired=fired)

    def end(self, outcome: Outcome, pushed: Collection[Pushed]) -> Outcome:
        # The task may have come to know a secret only after it had pushed a value that holds it.
        for value in pushed if pushed and self._runtime.storage.masker().has_secrets else ():
            if (sealed := self.hand_on_value(value)) is not value:
                self._runtime.push(sealed)
        if outcome.values:
            outcome.values = tuple(map(self.hand_on_value, outcome.values))
        if outcome.asset_updates:
            outcome.asset_updates = tuple(replace(one, extra=self.hand_on(one.extra)) for one in outcome.asset_updates)
        if deferral := outcome.deferral:
            resumption = replace(deferral.resumption, kwargs=self.hand_on(deferral.resumption.kwargs))
            question = deferral.question and self._masked_question(deferral.question)
            outcome.deferral = Deferral(resumption, deferral.trigger, question)
        return outcome

    def _masked_question(self, text: str) -> str:
        question, masker = json.loads(text), self._runtime.storage.masker()
        prose = {part: masker.mask(question[part]) for part in ("subject", "body") if question.get(part)}
        return json.dumps(question | prose)


def current_custody() -> Custody | None:
    """None outside an attempt, and in a process that has taken another runtime since."""
    running = getattr(sys.modules.get("rayflow.sdk.context.task_context"), "running", None)
    return running[-1].dag_run.custody if running and running[-1].dag_run.runtime is current_runtime() else None


class Received(Mapping[int, str]):
    """A task's values by map index. Only those that are read are opened, and count as read."""

    def __init__(self, stored: Mapping[int, str], custody: Custody) -> None:
        self.stored, self._custody = stored, custody

    def __getitem__(self, index: int) -> str:
        return self._custody.receive(self.stored[index])

    def peek(self, index: int) -> str:
        return self._custody.peek(self.stored[index])

    def __contains__(self, index: object) -> bool:
        return index in self.stored

    def __iter__(self) -> Iterator[int]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

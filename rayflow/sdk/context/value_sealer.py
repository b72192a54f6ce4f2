"""Sealing the secrets in an attempt's values, and keeping trigger input marked as such."""

import json
import os
from collections.abc import Collection

from msgspec.structs import replace

from rayflow.model.deferral import Deferral
from rayflow.model.envelopes import is_envelope
from rayflow.model.masking import secrets_in
from rayflow.model.params import is_password
from rayflow.model.protocol.work import Order, Outcome, Pushed
from rayflow.sdk.context.trigger_input import TriggerInput
from rayflow.sdk.runtime import TaskRuntime, current_attempt
from rayflow.sdk.secrets.masking import hide_all
from rayflow.storage.spills import unspilled


class ValueSealer:
    """Unseals the values that one attempt is given, and seals those that it stores."""

    def __init__(self, runtime: TaskRuntime, trigger_input: TriggerInput) -> None:
        self._runtime, self.trigger_input = runtime, trigger_input

    def unseal(self, text: str) -> str:
        """Return the whole of a stored text. Its secrets are masked from now on."""
        if not is_envelope(text := unspilled(self._runtime.storage, text)):
            return text
        whole, envelope, secrets = self._runtime.storage.open_envelope(text)
        hide_all(secrets, self._runtime)
        if envelope.origin:
            self.trigger_input.received[whole] = envelope.origin
        return whole

    def peek(self, text: str) -> str:
        """Return the whole of a stored text for Rayflow's own use, which does not count as the task's reading it."""
        return self._runtime.storage.keyring.open(unspilled(self._runtime.storage, text)).text

    def seal(self, text: str, name: str | None = None) -> str:
        """Return the text to store for JSON that this attempt has made."""
        storage = self._runtime.storage
        stored = storage.to_envelope(text, name, self.trigger_input.origin())
        if stored is not text:
            hide_all(storage.open_envelope(stored).secrets, self._runtime)
        return stored

    def seal_value(self, value: Pushed) -> Pushed:
        data = self.seal(value.data, value.key)
        return value if data is value.data else Pushed(value.key, data, value.length)

    def get_variable(self, key: str) -> str | None:
        text, origin = self._runtime.get_variable_with_origin(key) or (None, None)
        if origin:
            self.trigger_input.received[json.dumps(text)] = origin
        return text

    def set_variable(self, key: str, value: str, description: str | None) -> None:
        self._runtime.set_variable(key, value, description, self.trigger_input.origin())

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
            fired = replace(fired, event=self.unseal(fired.event))
        order.resumption = replace(resumption, kwargs=self.unseal(resumption.kwargs), fired=fired)

    def end(self, outcome: Outcome, pushed: Collection[Pushed]) -> Outcome:
        # The task may have come to know a secret only after it had pushed a value that holds it.
        if pushed and self._runtime.storage.masker().has_secrets:
            for value in pushed:
                if (sealed := self.seal_value(value)) is not value:
                    self._runtime.push(sealed)
        if outcome.values:
            outcome.values = tuple(map(self.seal_value, outcome.values))
        if outcome.asset_updates:
            outcome.asset_updates = tuple(replace(one, extra=self.seal(one.extra)) for one in outcome.asset_updates)
        if deferral := outcome.deferral:
            resumption = replace(deferral.resumption, kwargs=self.seal(deferral.resumption.kwargs))
            question = deferral.question and self._masked_question(deferral.question)
            outcome.deferral = Deferral(resumption, deferral.trigger, question)
        return outcome

    def _masked_question(self, text: str) -> str:
        question, masker = json.loads(text), self._runtime.storage.masker()
        prose = {part: masker.mask(question[part]) for part in ("subject", "body") if question.get(part)}
        return json.dumps(question | prose)


def current_sealer() -> ValueSealer | None:
    """Return the sealer of the current attempt, if there is one."""
    attempt = current_attempt()
    return attempt.context.dag_run.sealer if attempt else None


def _read_all_before_a_fork() -> None:
    """Count the whole conf as read, since what the child reads could not be noted."""
    if (sealer := current_sealer()) and sealer.trigger_input.is_watching:
        sealer.trigger_input.read_everything()


os.register_at_fork(before=_read_all_before_a_fork)

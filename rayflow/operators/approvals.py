"""Tasks that wait, with no worker, for a person to choose or to fill in a form."""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import urlencode

from rayflow.model.errors import InvalidError
from rayflow.model.masking import MASK
from rayflow.model.params import check_param
from rayflow.model.questions import is_secret_field
from rayflow.operators.branch import BranchMixIn
from rayflow.sdk.bases.operator import BaseOperator
from rayflow.sdk.bases.skip_mixin import SkipMixin
from rayflow.sdk.context.task_context import Context, get_current_context
from rayflow.sdk.context.task_instance import TaskInstance, page_of
from rayflow.sdk.definitions.options import Callbacks, as_list, converted, duration
from rayflow.sdk.definitions.params import Param, ParamsDict
from rayflow.sdk.exceptions import AirflowException, AirflowFailException, TaskAwaitingInput
from rayflow.sdk.execution.deferral import AGAIN, mask_field, with_secrets
from rayflow.sdk.notifications.callbacks import run_callbacks

Answer = dict[str, Any]
Users = Mapping[str, str] | str | Iterable[Mapping[str, str] | str] | None


class HITLTriggerEventError(AirflowException):
    pass


class HITLTimeoutError(HITLTriggerEventError):
    """Nobody answered in time, and the question has no defaults."""


class HITLRejectException(AirflowFailException):
    pass


def _question(
    subject: str, options: Any, body: str | None, defaults: Any, multiple: bool, params: ParamsDict, users: Users
) -> dict[str, Any]:
    options, defaults = as_list(options), as_list(defaults)
    if not options or not all(isinstance(option, str) for option in options):
        raise ValueError(f"options must be a list of one or more strings, not {options!r:.200}")
    if strays := [default for default in defaults if default not in options]:
        raise ValueError(f"The default {strays[0]!r} is not one of the options")
    if len(defaults) > 1 and not multiple:
        raise ValueError("There can be several defaults only with multiple=True")
    fields = {name: _field(name, param) for name, param in params.declared.items()}
    question = {
        "subject": str(subject),
        "body": body and str(body),
        "options": options,
        "defaults": defaults or None,
        "multiple": bool(multiple),
        "params": fields,
        "assigned_users": _people(users),
    }
    return _as_json(question)  # type: ignore[no-any-return]


def _people(users: Users) -> list[dict[str, str]]:
    named = [{"id": user, "name": user} if isinstance(user, str) else user for user in as_list(users)]
    return [{"id": str(user["id"]), "name": str(user["name"])} for user in named]


def _field(name: str, param: Param) -> dict[str, Any]:
    is_required = not param.has_value
    try:
        # Airflow files also make a field required by giving it a default that fails its schema.
        check_param(name, param.schema, None if is_required else _as_json(param.value))
    except InvalidError:
        is_required = True
    value = None if is_required else param.value
    field = {"value": value, "description": param.description, "schema": param.schema, "required": is_required}
    return field | {"value": MASK} if value and is_secret_field(name, field) else field


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str), parse_constant=str)


def _mask_defaults(form: ParamsDict) -> None:
    for name, param in form.declared.items():
        if is_secret_field(name, _field(name, param)):
            mask_field(form[name])


def _result(event: Answer, form: ParamsDict) -> Answer:
    if "error" in event:
        required = [name for name, param in form.declared.items() if _field(name, param)["required"]]
        lack = f"its param {required[0]!r} has no default" if required else "the question has no defaults"
        raise HITLTimeoutError(f"{event['error']}, and {lack}")
    _mask_defaults(form)
    return event | {"params_input": form.dump() | (event.get("params_input") or {})}


class HITLOperator(BaseOperator):
    """Asks a person a question, and waits for the answer.

    Its value is the answer: `chosen_options`, `params_input`, `responded_by_user` and `responded_at`.
    """

    template_fields: Sequence[str] = ("subject", "body")

    def __init__(
        self,
        *,
        subject: str,
        options: list[str],
        body: str | None = None,
        defaults: str | list[str] | None = None,
        multiple: bool = False,
        params: Mapping[str, Any] | None = None,
        notifiers: Callbacks = None,
        assigned_users: Users = None,
        response_timeout: timedelta | float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.subject, self.body, self.options, self.multiple = subject, body, options, multiple
        self.defaults = as_list(defaults) or None
        # They are the form's fields, so a run's conf has no say in them.
        self.form = ParamsDict(params)
        self.params.update(self.form.declared)
        self.notifiers, self.assigned_users = as_list(notifiers), assigned_users
        self.response_timeout = converted(f"Task {self.task_id!r}", "response_timeout", duration, response_timeout)
        if self.response_timeout is None:
            # Before Airflow 3.2, this was how the wait was limited.
            self.response_timeout, self.execution_timeout = self.execution_timeout, None
        if isinstance(options, list | tuple) or "options" not in self.template_fields:
            self._question()

    @classmethod
    def _users_assigned_by(cls, arguments: Mapping[str, Any]) -> tuple[str, ...]:
        return tuple(sorted(person["id"] for person in _people(arguments.get("assigned_users"))))

    def _question(self) -> dict[str, Any]:
        return _question(
            self.subject, self.options, self.body, self.defaults, self.multiple, self.form, self.assigned_users
        )

    def execute(self, context: Context) -> Any:
        question = self._question()
        _mask_defaults(self.form)
        run_callbacks(self.notifiers, context)
        raise TaskAwaitingInput(question=question, method_name="execute_complete", timeout=self.response_timeout)

    def execute_complete(self, context: Context, event: Answer) -> Any:
        answer = _result(event, self.form)
        who = (answer.get("responded_by_user") or {}).get("name") or "With no answer in time, the task"
        self.log.info("%s chose: %s", who, ", ".join(answer["chosen_options"]))
        return answer

    def generate_link_to_ui(
        self,
        *,
        task_instance: TaskInstance,
        base_url: str | None = None,
        options: str | list[str] | None = None,
        params_input: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the page on which the question is answered, with these choices filled in."""
        page = f"{page_of(task_instance, base_url)}/required_actions"
        fields = self._question()["params"]
        filled = {k: v for k, v in (params_input or {}).items() if not is_secret_field(k, fields.get(k, {}))}
        typed = {k: v if isinstance(v, str) else json.dumps(v, default=str) for k, v in filled.items()}
        query = urlencode(({"_options": as_list(options)} if options else {}) | typed, doseq=True)
        return f"{page}?{query}" if query else page

    @staticmethod
    def generate_link_to_ui_from_context(*, context: Context, **kwargs: Any) -> str:
        return str(context["task"].generate_link_to_ui(task_instance=context["ti"], **kwargs))


class ApprovalOperator(SkipMixin, HITLOperator):
    """Asks for Approve or Reject. A rejection skips its children or, with `fail_on_reject`, fails it."""

    APPROVE, REJECT = "Approve", "Reject"

    def __init__(
        self, *, ignore_downstream_trigger_rules: bool = False, fail_on_reject: bool = False, **kwargs: Any
    ) -> None:
        if fixed := {"options", "multiple"} & kwargs.keys():
            raise ValueError(f"An ApprovalOperator asks for Approve or Reject, so it takes no {min(fixed)}")
        super().__init__(options=[self.APPROVE, self.REJECT], multiple=False, **kwargs)
        self.ignore_downstream_trigger_rules, self.fail_on_reject = ignore_downstream_trigger_rules, fail_on_reject

    def execute_complete(self, context: Context, event: Answer) -> Any:
        answer = super().execute_complete(context, event)
        if answer["chosen_options"] != [self.APPROVE]:
            if self.fail_on_reject:
                raise HITLRejectException("The request was rejected")
            after = self.get_flat_relatives() if self.ignore_downstream_trigger_rules else self.downstream_list
            self.skip(context["ti"], [task for task in after if not task.is_teardown])
        return answer


class HITLBranchOperator(BranchMixIn, HITLOperator):
    """Asks which children to follow. Each option is a child's id, unless `options_mapping` gives that id."""

    def __init__(self, *, options_mapping: Mapping[str, str] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.options_mapping = dict(options_mapping or {})
        if strays := self.options_mapping.keys() - set(self.options):
            raise ValueError(f"Task {self.task_id!r}: {min(strays)!r} is in options_mapping, and is not an option")

    def execute_complete(self, context: Context, event: Answer) -> Any:
        chosen = super().execute_complete(context, event)["chosen_options"]
        return self.do_branch(context, [self.options_mapping.get(option, option) for option in chosen])


class HITLEntryOperator(HITLOperator):
    """Asks only for its `params`."""

    OK = "OK"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs if "options" in kwargs else {"options": [self.OK], "defaults": [self.OK]} | kwargs)


def request_input(
    *,
    subject: str,
    options: list[str],
    body: str | None = None,
    defaults: str | list[str] | None = None,
    multiple: bool = False,
    params: Mapping[str, Any] | None = None,
    notifiers: Callbacks = None,
    assigned_users: Users = None,
    timeout: timedelta | None = None,
    key: str | None = None,
) -> Answer:
    """Ask from inside a task's function. Once there is an answer, the function runs again and this call returns it."""
    context, form, key = get_current_context(), ParamsDict(params), key or subject
    if key in context.ti.answers:
        return _result(with_secrets(context, context.ti.answers[key]), form)
    question = _question(subject, options, body, defaults, multiple, form, assigned_users)
    _mask_defaults(form)
    run_callbacks(notifiers, context)
    kwargs = {"answers": dict(context.ti.answers), "key": key}
    raise TaskAwaitingInput(question=question, method_name=AGAIN, kwargs=kwargs, timeout=timeout)

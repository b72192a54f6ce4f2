"""The operator that sends an e-mail."""

from collections.abc import Mapping, Sequence
from typing import Any

from rayflow.sdk.bases.operator import BaseOperator
from rayflow.sdk.context.task_context import Context
from rayflow.sdk.notifications.mail import Addresses, send_email


class EmailOperator(BaseOperator):
    template_fields: Sequence[str] = ("to", "subject", "html_content", "files", "cc", "bcc")
    template_ext: Sequence[str] = (".html",)

    def __init__(
        self,
        *,
        to: Addresses,
        subject: str,
        html_content: str,
        files: Sequence[str] | None = None,
        cc: Addresses = None,
        bcc: Addresses = None,
        mime_subtype: str = "mixed",
        mime_charset: str = "utf-8",
        custom_headers: Mapping[str, str] | None = None,
        from_email: str | None = None,
        conn_id: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.to, self.cc, self.bcc, self.from_email = to, cc, bcc, from_email
        self.subject, self.html_content, self.files = subject, html_content, files
        self.mime_subtype, self.mime_charset = mime_subtype, mime_charset
        self.custom_headers, self.conn_id = custom_headers, conn_id

    def execute(self, context: Context) -> None:
        send_email(**{name: getattr(self, name) for name in EmailOperator._own_arguments})

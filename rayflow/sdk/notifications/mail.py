"""Sending e-mail through the server in the `[smtp]` settings."""

import mimetypes
import re
import smtplib
import ssl
from collections.abc import Iterable, Mapping
from email.message import EmailMessage
from email.utils import formatdate, getaddresses, make_msgid
from pathlib import Path

from rayflow.sdk.context.configuration import conf
from rayflow.sdk.secrets.connections import Connection, ConnectionAccessor
from rayflow.settings import settings

Addresses = str | Iterable[str] | None


def _joined(addresses: Addresses) -> str:
    parts = re.split("[,;]", addresses) if isinstance(addresses, str) else addresses or ()
    return ", ".join(part.strip() for part in parts if part.strip())


def build_mime_message(
    mail_from: str | None,
    to: Addresses,
    subject: str,
    html_content: str,
    files: Iterable[str] | None = None,
    cc: Addresses = None,
    bcc: Addresses = None,
    mime_subtype: str = "mixed",
    mime_charset: str = "utf-8",
    custom_headers: Mapping[str, str] | None = None,
) -> tuple[EmailMessage, list[str]]:
    """Return the message, and all who are to get it."""
    message = EmailMessage()
    headers = {"From": mail_from, "To": _joined(to), "Cc": _joined(cc), "Date": formatdate()}
    headers |= {"Subject": " ".join(subject.split()), "Message-ID": make_msgid(domain="rayflow")}
    for name, value in {**headers, **(custom_headers or {})}.items():
        if value:
            message[name] = value
    message.set_content(html_content, subtype="html", charset=mime_charset)
    for file in map(Path, files or ()):
        maintype, subtype = (mimetypes.guess_type(file)[0] or "application/octet-stream").split("/")
        # The id lets the text show an attached image, as cid:name.
        message.add_attachment(file.read_bytes(), maintype, subtype, filename=file.name, cid=f"<{file.name}>")
    if message.is_multipart():
        message.set_type(f"multipart/{mime_subtype}")
    return message, [address for _, address in getaddresses([*filter(None, map(_joined, (to, cc, bcc)))])]


def send_email(
    to: Addresses,
    subject: str,
    html_content: str,
    files: Iterable[str] | None = None,
    dryrun: bool = False,
    cc: Addresses = None,
    bcc: Addresses = None,
    mime_subtype: str = "mixed",
    mime_charset: str = "utf-8",
    conn_id: str | None = None,
    custom_headers: Mapping[str, str] | None = None,
    from_email: str | None = None,
) -> None:
    """Send an e-mail.

    The login is that of the connection `conn_id`, or else of `[email] email_conn_id`, or else of `[smtp]`.
    """
    smtp = settings().smtp
    sender = from_email or conf.get("email", "from_email", None) or smtp.smtp_mail_from
    message, recipients = build_mime_message(
        sender, to, subject, html_content, files, cc, bcc, mime_subtype, mime_charset, custom_headers
    )
    if dryrun:
        return

    address = (smtp.smtp_host, smtp.smtp_port)
    if smtp.smtp_ssl:
        server: smtplib.SMTP = smtplib.SMTP_SSL(
            *address, timeout=smtp.smtp_timeout, context=ssl.create_default_context()
        )
    else:
        server = smtplib.SMTP(*address, timeout=smtp.smtp_timeout)
    with server:
        if smtp.smtp_starttls and not smtp.smtp_ssl:
            server.starttls(context=ssl.create_default_context())
        configured = Connection(login=smtp.smtp_user, password=conf.get("smtp", "smtp_password", None))
        usual = conf.get("email", "email_conn_id")
        account = Connection.get(conn_id) if conn_id else ConnectionAccessor().get(usual, configured)
        if account.login and account.password:
            server.login(account.login, account.password)
        server.send_message(message, to_addrs=recipients)

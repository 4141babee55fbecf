"""Writes events as a message for a phone, and sends it to apprise URLs and to commands. No URL is printed."""

import copy
import json
import logging
import os
import re
import shlex
import signal
import subprocess
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from vissl_tb.common.reporting import InputError, import_extra
from vissl_tb.common.secrets import MASK, masked
from vissl_tb.common.text import counted, name_ranks, printable, short_hash
from vissl_tb.common.worker import in_background
from vissl_tb.watch.events import WatchEvent

_MOST_IN_FULL, _MOST_NAMED, _LONGEST_LINE = 4, 20, 240
_ROOM_FOR_MARKUP = 20
# Then come other alerts, and `finished` last.
_ORDER = ("failed", "killed", "signalled", "exited", "blocked", "no_progress", "stalled", "diverged")
# Chat services act on `@channel`, `<!here>` and `[text](url)`. These look-alikes mean nothing to them.
_HARMLESS = str.maketrans({"@": "\uff20", "<": "\u2039", ">": "\u203a"})
NOTIFY_VARIABLE = "VISSL_TB_NOTIFY"
_TIMEOUT_SEC = 30.0
_TARGET_LISTS = ("targets", "topics", "channels")
_SHOW_MARKDOWN = ("mmost", "rocket", "zulip", "discord", "gchat")  # whatever format a message claims to have
_PUBLIC_FIELDS = ("run", "kind", "step", "ranks", "hosts", "message")


class Message(NamedTuple):
    title: str
    body: str


def compose(events: Sequence[WatchEvent], limit: int, *, is_markdown: bool = False) -> Message:
    """Write a message whose title and body have at most `limit` characters together."""
    for in_full in range(_MOST_IN_FULL, 0, -1):
        title, body = _compose(events, in_full)
        # Markdown's marks become their full-width look-alikes.
        title = re.sub(r"[*_`~]", lambda it: chr(ord(it[0]) + 0xFEE0), title) if is_markdown else title
        title = title[: limit // 3]
        room = limit - len(title) - _ROOM_FOR_MARKUP
        if len(body) <= room:
            break
    body = body if len(body) <= room else f"{body[: max(0, room - 3)]}..."
    return Message(title, "```\n{}\n```".format(body.replace("`", "'")) if is_markdown else body)


def _compose(events: Sequence[WatchEvent], in_full: int) -> Message:
    """Describe the first few events in full, the worst first, and only name the others' jobs."""
    ordered = sorted(events, key=_urgency)
    kinds = Counter(event.kind for event in ordered)
    if len(ordered) == 1:
        title = f"{ordered[0].run}: {ordered[0].kind}"
    else:
        listed = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        title = f"{counted(len({event.log for event in ordered}), 'job')}: {listed}"
    paragraphs = [_paragraph(event) for event in ordered[:in_full]]
    if rest := ordered[in_full:]:
        named = ", ".join(f"{event.run} ({event.kind})" for event in rest[:_MOST_NAMED])
        paragraphs.append(_as_text(f"And {len(rest)} more: {named}", 600))
    return Message(_as_text(title, 120), "\n\n".join(paragraphs))


def format_line(event: WatchEvent) -> str:
    """Describe an event in one line, for a terminal or a cron mail."""
    return printable(f"{event.run}: {event.kind}: {event.message}").replace("\n", " ")


def _urgency(event: WatchEvent) -> int:
    return _ORDER.index(event.kind) if event.kind in _ORDER else len(_ORDER) + (event.kind == "finished")


def _paragraph(event: WatchEvent) -> str:
    lines = [f"{event.run}: {event.kind}", event.message]
    ranks = name_ranks(event.ranks) if event.ranks else ""
    where = " on ".join(filter(None, [ranks, ", ".join(event.hosts[:4])]))
    if where not in event.message:
        lines.append(f"Where: {where}")
    return "\n".join([*(_as_text(line, _LONGEST_LINE) for line in lines), _why_command(event.log)])


def _why_command(log: str) -> str:
    """Return a command that can be pasted, even if the folder's name has characters that chats act on."""
    if not re.search(r"[@<>\]]", log) and log.isprintable():
        return f"vissl-tb why {shlex.quote(log)}"
    escaped = re.sub(
        rb"[^\w/. -]", lambda byte: b"\\x%02x" % byte[0][0], log.encode(errors="surrogateescape")
    )
    return f"vissl-tb why $'{escaped.decode()}'"


def _as_text(text: str, limit: int) -> str:
    line = printable(" ".join(text.split())).translate(_HARMLESS).replace("](", "] (")
    return line if len(line) <= limit else f"{line[: limit - 3]}..."


class Receiver(Protocol):
    key: str  # names it in the state file
    title: str  # names it in a warning

    def deliver(self, events: Sequence[WatchEvent]) -> str | None:
        """Send the events, within a limited time. Return why that failed, or None."""


class ServiceReceiver:
    """Sends one message to one target of an apprise URL, such as one of its topics."""

    def __init__(self, service: Any, url: str, title: str, target: object) -> None:
        self.key, self.title = short_hash(f"{url}{target or ''}"), title
        self._service, self._url = service, url
        self._sending: Future[str | None] | None = None

    def deliver(self, events: Sequence[WatchEvent]) -> str | None:
        if self._sending is None or self._sending.done():  # or the last try still hangs
            self._sending = in_background(partial(self._send, events))
            if wait([self._sending], _TIMEOUT_SEC).done:
                error = self._sending.exception()  # its text could hold the URL
                return self._sending.result() if error is None else type(error).__name__
        return f"no answer in {_TIMEOUT_SEC:g} s"

    def _send(self, events: Sequence[WatchEvent]) -> str | None:
        import apprise

        service = self._service
        is_markdown = self._url.partition(":")[0].lower().removesuffix("s") in _SHOW_MARKDOWN
        message = compose(events, service.body_maxlen, is_markdown=is_markdown)
        client = apprise.Apprise(service)
        with apprise.LogCapture(level=logging.WARNING, fmt="%(message)s") as log:
            if client.notify(title=message.title, body=message.body, body_format="text"):
                return None
            reason = log.getvalue().strip().partition("\n")[0]
        for part in sorted(re.findall(r"[\w-]{4,}", self._url.partition("://")[2]), key=len, reverse=True):
            reason = reason.replace(part, MASK)
        return printable(masked(reason))[:300] or "no reason was given"


def _receivers_of_url(url: str, number: int) -> list[Receiver]:
    """Make a receiver for each of the URL's targets, so that a bad one does not make the others repeat."""
    apprise = import_extra("apprise", "notify", "--notify")
    logging.getLogger("apprise").propagate = False  # it would print the URL
    logging.getLogger("apprise").addHandler(logging.NullHandler())
    client, title = apprise.Apprise(asset=apprise.AppriseAsset(async_mode=False)), f"notify URL {number}"
    if not client.add(url):
        raise InputError(f"apprise does not take {title}; see its list of URLs for your service")
    receivers: list[Receiver] = []
    for service in client:
        lists = [
            it
            for it in _TARGET_LISTS
            if isinstance(vars(service).get(it), list) and len(vars(service)[it]) > 1
        ]
        for place, target in enumerate(vars(service)[lists[0]] if len(lists) == 1 else [None], start=1):
            single = copy.copy(service)
            vars(single).update({} if target is None else {lists[0]: [target]})
            own_title = title if target is None else f"target {place} of {title}"
            receivers.append(
                ServiceReceiver(single, url, own_title, target or (receivers and len(receivers)))
            )
    return receivers


class CommandReceiver:
    """Runs the user's shell command with the events on its stdin, one JSON object a line."""

    def __init__(self, command: str) -> None:
        self.key, self.title = short_hash(command), "the command"
        self._command = command

    def deliver(self, events: Sequence[WatchEvent]) -> str | None:
        lines = [
            json.dumps({name: getattr(event, name) for name in _PUBLIC_FIELDS}) + "\n" for event in events
        ]
        with subprocess.Popen(
            self._command, shell=True, stdin=subprocess.PIPE, start_new_session=True
        ) as process:
            try:
                process.communicate("".join(lines).encode(), _TIMEOUT_SEC)
            except subprocess.TimeoutExpired:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        return None if process.returncode == 0 else f"exit code {process.returncode}"


def receivers_of(urls: Sequence[str], file: Path | None, command: str | None) -> list[Receiver]:
    """Make the receivers. With no URL given, those in the variable count, with spaces between them."""
    lines = [] if file is None else file.read_text("utf-8-sig", errors="replace").splitlines()
    urls = [*urls, *(url for line in lines if not line.lstrip().startswith("#") for url in line.split())]
    if file is not None and not urls:
        raise InputError(f"{file} holds no URL")
    urls = list(dict.fromkeys(urls or os.environ.get(NOTIFY_VARIABLE, "").split()))
    receivers = [it for number, url in enumerate(urls, start=1) for it in _receivers_of_url(url, number)]
    return [*receivers, CommandReceiver(command)] if command else receivers

"""Sends events to apprise URLs and to commands. A URL holds secrets, so none is ever printed or stored."""

import json
import logging
import os
import signal
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from vissl_tb.common.extras import import_extra
from vissl_tb.common.reporting import InputError
from vissl_tb.common.text import short_hash
from vissl_tb.watch.memory import WatchEvent
from vissl_tb.watch.message import compose

NOTIFY_VARIABLE = "VISSL_TB_NOTIFY"
_TIMEOUT_SEC = 30.0
_PUBLIC_FIELDS = ("run", "kind", "step", "ranks", "hosts", "message")


class Receiver(Protocol):
    key: str  # names it in the state file
    title: str  # names it in a warning

    def deliver(self, events: Sequence[WatchEvent]) -> bool:
        """Send the events, within a limited time, and return whether that worked."""


class UrlReceiver:
    """Sends one message to an apprise URL."""

    def __init__(self, url: str, number: int) -> None:
        apprise = import_extra("apprise", "notify", "--notify")
        logging.getLogger("apprise").disabled = True  # it would print the URL
        self.key, self.title = short_hash(url), f"notify URL {number}"
        self._client = apprise.Apprise(asset=apprise.AppriseAsset(async_mode=False))
        self._sending: threading.Thread | None = None
        if not self._client.add(url):
            raise InputError(f"apprise does not take {self.title}; see its list of URLs for your service")

    def deliver(self, events: Sequence[WatchEvent]) -> bool:
        if self._sending is not None and self._sending.is_alive():  # the last try still hangs
            return False
        message, results = compose(events), []

        def send() -> None:
            with suppress(Exception):  # its text could hold the URL
                results.append(
                    self._client.notify(title=message.title, body=message.body, body_format="text")
                )

        self._sending = threading.Thread(target=send, daemon=True)
        self._sending.start()
        self._sending.join(_TIMEOUT_SEC)
        return any(results)


class CommandReceiver:
    """Runs the user's shell command with the events on its stdin, one JSON object a line."""

    def __init__(self, command: str) -> None:
        self.key, self.title = short_hash(command), "the command"
        self._command = command

    def deliver(self, events: Sequence[WatchEvent]) -> bool:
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
        return process.returncode == 0


def receivers_of(urls: Sequence[str], command: str | None) -> list[Receiver]:
    """Make the receivers. With no URL given, those in the variable count, with spaces between them."""
    urls = list(dict.fromkeys(urls or os.environ.get(NOTIFY_VARIABLE, "").split()))
    receivers: list[Receiver] = [UrlReceiver(url, number) for number, url in enumerate(urls, start=1)]
    return [*receivers, CommandReceiver(command)] if command else receivers

"""The exchange on ranks other than 0.

A message is `[posts, progress, request]`. A request, `[number, seconds]`, asks for a sync, and is
answered with `[number, synced, awaited ranks, awaited tags]`. `GOODBYE` is a rank's last message.
"""

import json

from vissl_tb.core.problems import Problems
from vissl_tb.core.worker import Goal, Ticket
from vissl_tb.merge.exchange import Exchange, Place
from vissl_tb.merge.mailboxes import Mailboxes
from vissl_tb.merge.merger import Progress

GOODBYE = "goodbye"


class Sender(Exchange):
    def __init__(self, place: Place, problems: Problems) -> None:
        super().__init__(place, problems)
        self._unsent: bytes | None = None
        self._told: Progress | None = None
        self._requests = 0
        self._asked: dict[Ticket, int] = {}

    def _cycle(self) -> None:
        if not self._cut_off:
            mailboxes = self._connected()
            self._send(mailboxes)
            if self._asked:
                self._read_reply(mailboxes)
            if (self._unsent or self._asked) and mailboxes.rank_0_closed():
                self._cut_off = True
        if self._cut_off:
            if self._take(len(self._inbox)):
                self._problems.warn(
                    "store", f"rank 0 has closed, so rank {self._place.rank}'s metrics are dropped"
                )
            for ticket in self._tickets:
                ticket.settle()

    def _send(self, mailboxes: Mailboxes) -> None:
        if self._unsent is None:
            posts, progress = self._next_batch()
            request = None
            new = [ticket for ticket in self._tickets if ticket not in self._asked]
            if new and progress is not None:
                self._requests += 1
                self._asked.update(dict.fromkeys(new, self._requests))
                request = (self._requests, min(ticket.seconds_left for ticket in new))
            progress = progress or self._progress_within(posts, self._told or Progress())
            if posts or request or progress != self._told:
                self._unsent, self._told = json.dumps([posts, progress, request]).encode(), progress
        if self._unsent is not None and mailboxes.offer(self._unsent):
            self._unsent = None

    def _read_reply(self, mailboxes: Mailboxes) -> None:
        number, synced, ranks, tags = mailboxes.reply() or (0, False, (), ())
        for ticket in [ticket for ticket, asked in self._asked.items() if asked <= number]:
            if ranks:
                self._warn_of_wait(ranks, tags)
            elif not synced:
                self._problems.warn("unsynced", "rank 0 could not get the latest metrics onto its disk")
            if ticket.goal is Goal.CLOSED:
                mailboxes.offer(json.dumps(GOODBYE).encode())
            ticket.settle()
        self._asked = {
            ticket: asked
            for ticket, asked in self._asked.items()
            if ticket.seconds_left and not ticket.settled
        }

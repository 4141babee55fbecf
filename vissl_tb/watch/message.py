"""Writes one look's events as a message that is readable on a phone."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from vissl_tb.common.text import counted, name_ranks, printable
from vissl_tb.watch.events import WatchEvent

_MOST_IN_FULL, _MOST_NAMED, _LONGEST_LINE = 4, 20, 240
_ROOM_FOR_MARKUP = 20
# Then come other alerts, and `finished` last.
_ORDER = ("failed", "killed", "signalled", "exited", "blocked", "no_progress", "stalled", "diverged")
# Chat services act on `@channel`, `<!here>` and `[text](url)`. These look-alikes mean nothing to them.
_HARMLESS = str.maketrans({"@": "\uff20", "<": "\u2039", ">": "\u203a"})


class Message(NamedTuple):
    title: str
    body: str


def compose(events: Sequence[WatchEvent], limit: int, *, is_markdown: bool = False) -> Message:
    """Write a message whose title and body have at most `limit` characters together."""
    for in_full in range(_MOST_IN_FULL, 0, -1):
        title, body = _compose(events, in_full)
        title = (
            re.sub(r"[*_`~]", lambda it: chr(ord(it[0]) + 0xFEE0), title) if is_markdown else title
        )  # look-alikes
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

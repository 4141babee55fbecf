"""Formats text for a path, a CSV cell, a Markdown table or a message, so that users' text stays text."""

import difflib
import hashlib
import math
import re
from collections.abc import Collection, Iterable
from datetime import datetime, timezone
from typing import Any
from urllib.parse import quote

_LONGEST_NAME = 200
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:10]


def path_component(text: str) -> str:
    """Turn text into an ASCII file name that no other text gives: `12[3].srv` becomes `12%5B3%5D.srv`."""
    name = hide_from_tensorboard(quote(text, safe="=", errors="surrogatepass"))
    if name.startswith("."):
        name = "%2E" + name[1:]
    if len(name) > _LONGEST_NAME:
        name = f"{name[:_LONGEST_NAME]}+{short_hash(text)}"
    return name


def folder_name(text: str) -> str:
    """Escape only what would make a value more than one folder, or another placeholder."""
    return re.sub(r"[/%$\0-\x1f]|^\.(?=\.?$)", lambda match: f"%{ord(match[0]):02X}", text)


def hide_from_tensorboard(name: str) -> str:
    """Escape `tfevents` in a name, because TensorBoard takes any such file for an event file."""
    return name.replace("tfevents", "tf%65vents")


def csv_cell(text: str) -> str:
    """Quote `text`, and put an apostrophe before what a spreadsheet would run as a formula."""
    runs = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    if runs and not _NUMBER.fullmatch(text):
        text = "'" + text
    if _NEEDS_QUOTES.search(text):
        text = '"' + text.replace('"', '""') + '"'
    return text


def markdown_cell(text: str) -> str:
    """Escape text so that it is one line with no markup."""
    return re.sub(r"[^A-Za-z0-9 ,:.-]", lambda match: f"&#{ord(match[0])};", " ".join(text.split()))


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.0) -> str | None:
    """Return the choice that is most like `word`, or None if none is as similar as `cutoff` (0 to 1)."""
    by_folded = {choice.casefold(): choice for choice in choices}
    # For `loss`, a tag such as `train/loss` is a better guess than one that only has similar letters.
    longer = [folded for folded in by_folded if folded.endswith(f"/{word.casefold()}")]
    matches = sorted(longer, key=len) or difflib.get_close_matches(word.casefold(), by_folded, 1, cutoff)
    return by_folded[matches[0]] if matches else None


def what_there_is(word: str, choices: Collection[str]) -> str:
    """End a complaint about an unknown word with the nearest choice, and a list of the others."""
    names = sorted(choices, key=natural_order)
    listed = ", ".join(names[:30]) + (f" and {len(names) - 30} more" if len(names) > 30 else "")
    return printable(f"; did you mean {nearest(word, names)!r}? There are: {listed}") if names else ""


def natural_order(name: str) -> tuple[list[float | str], str]:
    """Return a sort key by which `version_2` comes before `version_10`, and `lr=3e-4` before `lr=0.01`."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)", name)
    return [float(part) if place % 2 else part for place, part in enumerate(parts)], name


def name_ranks(ranks: Iterable[int]) -> str:
    """Format ranks for a message, as in `ranks 0, 2`. At most eight are listed."""
    ordered = sorted(ranks)
    listed = ", ".join(map(str, ordered[:8]))
    more = f" and {len(ordered) - 8} more" if len(ordered) > 8 else ""
    return f"rank{'s' if len(ordered) > 1 else ''} {listed}{more}"


def printable(text: str) -> str:
    """Escape the characters that a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(it if it.isprintable() or it == "\n" else ascii(it)[1:-1] for it in text)


def duration(seconds: float) -> str:
    """Format a time in seconds, minutes or hours, whichever reads best."""
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def utc(wall_time: float) -> str | None:
    """Format a time as in `2026-12-25T13:15:14Z`, or return None if it is out of range."""
    try:
        return datetime.fromtimestamp(wall_time, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    except (OSError, OverflowError, ValueError):
        return None


def name_span(numbers: range) -> str:
    """Format consecutive numbers as `3` or `3 to 7`."""
    return str(numbers[0]) if len(numbers) == 1 else f"{numbers[0]} to {numbers[-1]}"


def counted(number: int, noun: str) -> str:
    """Format a count, as in `1 job` and `2,000 jobs`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def json_number(value: Any) -> Any:
    """Return a value as JSON can hold it. JSON has no NaN or infinity, so those become text."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value

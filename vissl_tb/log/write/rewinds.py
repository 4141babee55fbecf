"""Encodes a rewind so that both of TensorBoard's servers follow it. Our own readers go by its note."""

import time
from collections.abc import Iterator, Mapping

from tensorboard.compat.proto.event_pb2 import Event

from vissl_tb.log.format.entries import EMBEDDING_PREFIX, HPARAMS_PREFIX, Points
from vissl_tb.log.format.events import framed, placeholder_event, repeated_point_event, rewinding_own_tags
from vissl_tb.log.format.framing import frame, split
from vissl_tb.log.format.notes import WRITER_NAME
from vissl_tb.log.read.overview import LogOverview


def with_superseded_points(rewinds: Mapping[str, int], overview: LogOverview) -> dict[str, int]:
    """Return those of the rewinds by which a tag may lose a point."""
    highest = {tag: overview.highest(tag) for tag in rewinds}
    return {tag: rewinds[tag] for tag, step in highest.items() if step is not None and step >= rewinds[tag]}


def covers_all_tags(step: int, rewinds: Mapping[str, int], overview: LogOverview) -> bool:
    """Return whether rewinding every tag to `step` would hide nothing that `rewinds` keeps."""
    tags = {tag: step for tag in overview.latest if not tag.startswith(HPARAMS_PREFIX)}
    return all(rewinds.get(tag, step + 1) <= step for tag in with_superseded_points(tags, overview))


def placeholders(step: int, rewinds: Mapping[str, int], overview: LogOverview) -> bytes:
    """Encode what the Rust server needs beside a note that rewinds every tag to `step`."""
    tags = [tag for tag in _known_to_tensorboard(overview) if rewinds.get(tag) == step]
    return framed(placeholder_event(step, time.time(), tags)) if tags else b""


def tag_rewinds(rewinds: Mapping[str, int], overview: LogOverview, last_kept: Mapping[str, Points]) -> bytes:
    """Encode the rewind of each tag to its own step. A tag in `last_kept` needs no placeholder."""
    events, now = [], time.time()
    by_step: dict[int, list[str]] = {}
    for tag in _known_to_tensorboard(overview) if rewinds else ():
        if tag in last_kept:
            events.append(repeated_point_event(tag, last_kept[tag]))
        elif tag in rewinds:
            by_step.setdefault(rewinds[tag], []).append(tag)
    events += [placeholder_event(step, now, tags) for step, tags in by_step.items()]
    return b"".join(map(framed, rewinding_own_tags(events, now)))


def without_unknown_placeholders(records: bytes, overview: LogOverview) -> Iterator[bytes]:
    """Yield records again, now that damage is known to have kept some tags from TensorBoard."""
    known = set(_known_to_tensorboard(overview))
    for payload in split(records, 0).payloads:
        event = Event.FromString(payload) if WRITER_NAME.encode() in payload else None
        if event is not None and event.source_metadata.writer == WRITER_NAME and event.summary.value:
            values = [value for value in event.summary.value if value.tag in known]
            event.summary.ClearField("value")
            event.summary.value.extend(values)
            payload = event.SerializeToString()
        yield frame(payload)


def _known_to_tensorboard(overview: LogOverview) -> list[str]:
    """Return the tags that TensorBoard has seen. A placeholder would hide any other for good."""
    tags = list(overview.latest)[: overview.readable_tag_count]
    return [tag for tag in tags if not tag.startswith(EMBEDDING_PREFIX)]

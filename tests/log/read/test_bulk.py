"""Reading many records at once gives just what reading them one by one gives."""

import math
import random

import pytest
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

import vissl_tb
from vissl_tb.analysis import curves as curves_module
from vissl_tb.log.format.bulk import BulkDecoder, PackedPayloads, split_in_bulk
from vissl_tb.log.format.decoder import Decoder
from vissl_tb.log.format.entries import ScalarColumns
from vissl_tb.log.format.events import framed
from vissl_tb.log.format.framing import frame, split

from support.logs import curves

TAG_SETS = [["a"], ["b"], ["né"], ["a long tag"], ["a", "b"], ["b", "cc"], ["cc", "b"], ["a", "a"], [""]]


def scalars(step, tags, values):
    summary = Summary(
        value=[Summary.Value(tag=tag, simple_value=value) for tag, value in zip(tags, values, strict=True)]
    )
    return framed(Event(wall_time=1e9 + step % 1000, step=step, summary=summary))


def random_file(chance):
    records = [framed(Event(wall_time=1.0, file_version="brain.Event:2"))]
    step, tag_sets = (
        chance.choice([0, 100, 16_300, 2**40, -50]),
        chance.sample(TAG_SETS, chance.randint(1, 4)),
    )
    for _ in range(chance.randint(100, 900)):
        tags, step = chance.choice(tag_sets), step + chance.choice([0, 1, 1, 1, 2]) - (chance.random() < 0.01)
        records.append(scalars(step, tags, [chance.choice([chance.random(), 0.0, math.inf]) for _ in tags]))
        if chance.random() < 0.005:
            text = Summary(
                value=[Summary.Value(tag="inner", image=Summary.Image(encoded_image_string=records[-1]))]
            )
            rewind = Event(wall_time=1.0, step=step - 20, session_log=SessionLog(status=SessionLog.START))
            odd = [framed(rewind), framed(rewind), framed(Event(wall_time=1.0, summary=text)), frame(b"\x09")]
            records.append(chance.choice(odd))
    return b"".join(records)


@pytest.mark.parametrize("seed", range(60))
def test_random_logs_read_the_same(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    for number in range(chance.randint(1, 3)):
        (tmp_path / f"events.out.tfevents.{number}").write_bytes(random_file(chance))

    def read():
        reader = curves_module.CurveReader(tmp_path, joins_scalars=False)
        return reader.read(), reader.abandoned

    in_bulk = read()
    monkeypatch.setattr(curves_module, "BulkDecoder", Decoder)
    assert in_bulk[0] and in_bulk == read()


def test_every_flipped_bit_and_every_cut_is_found():
    data = b"".join(scalars(step, ["a"], [0.5]) for step in range(70))
    assert isinstance(split_in_bulk(data).payloads, PackedPayloads)
    flipped = [data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :] for at in range(len(data))]
    for spoilt in (*flipped, *(data[:end] for end in (*range(20), *range(len(data) - 100, len(data) + 1)))):
        found = split_in_bulk(spoilt)
        assert found._replace(payloads=found.payloads[:]) == split(spoilt)


def test_torchs_log_is_read_in_bulk_as_tensorboard_reads_it(tmp_path):
    with SummaryWriter(tmp_path, max_queue=1000) as writer:
        for step in range(300):
            for tag in ("loss", "rate", "accuracy"):
                writer.add_scalar(tag, step + len(tag) / 8, step)
            if step == 150:
                writer.add_text("note", "in between", step)
    (path,) = tmp_path.iterdir()
    entries = BulkDecoder().decode(split_in_bulk(path.read_bytes()).payloads)
    assert [len(it.by_tag["loss"].steps) for it in entries if isinstance(it, ScalarColumns)] == [151, 149]
    assert vissl_tb.read_scalars(tmp_path) == curves(tmp_path) != {}

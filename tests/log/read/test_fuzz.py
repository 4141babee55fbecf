"""Any bytes give points or a warning, and never keep a job from resuming."""

import json
import shutil
import struct
import tempfile
import tracemalloc
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import vissl_tb
from vissl_tb.cli import main
from vissl_tb.common.file_names import INDEX_NAME
from vissl_tb.log.format import framing
from vissl_tb.log.read import index

from support.logs import event_files

pytestmark = pytest.mark.slow

fuzz = settings(max_examples=150, deadline=None, derandomize=True, database=None)
edits = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), st.binary(max_size=9)), min_size=1, max_size=4)
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
any_json = st.recursive(
    leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner), max_leaves=4
)
CURVE = [(step, step) for step in range(6)]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    with vissl_tb.TensorboardHook(tmp_path_factory.mktemp("sound")) as hook:
        for start in (0, 3):
            hook.on_start(start)
            hook.writer.add_text("note", "text", start)
            for step in range(start, 6):
                hook.log(step, {"a": step, "b": step})
    return hook.log_dir


def edited(data, changes):
    for place, length, new in changes:
        at = int(place * len(data))
        data = data[:at] + new + data[at + length :]
    return data


def survives(sound, spoil):
    """What is read from the spoilt log, after checking that it can be listed, exported and resumed."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(shutil.copytree(sound, Path(folder, "tb_logs", "local")))
        spoil(log)
        found = vissl_tb.read_scalars(log)
        for command in ("runs", "export"):
            result = CliRunner().invoke(main, [command, folder])
            assert result.exit_code == 0, (result.output, result.exception)
        with vissl_tb.TensorboardHook(folder, strict=True) as hook:
            hook.on_start(6)
            hook.log(6, {"a": 6})
        assert vissl_tb.read_scalars(log)["a"][-1] == (6, 6)
        return found


@fuzz
@given(edits)
def test_damaged_bytes_give_only_true_points(sound, changes):
    def spoil(log):
        (log / INDEX_NAME).unlink()
        (path,) = event_files(log)
        path.write_bytes(edited(path.read_bytes(), changes))

    assert set(survives(sound, spoil).get("a", ())) <= set(CURVE)


@fuzz
@given(st.integers(0, 100), edits)
def test_damaged_events_with_valid_checksums(sound, which, changes):
    def spoil(log):
        (path,) = event_files(log)
        payloads = framing.split(path.read_bytes()).payloads
        payloads[which % len(payloads)] = edited(payloads[which % len(payloads)], changes)
        path.write_bytes(b"".join(map(framing.frame, payloads)))
        (log / INDEX_NAME).unlink()

    assert survives(sound, spoil)


@fuzz
@given(edits)
def test_a_damaged_index(sound, changes):
    def spoil(log):
        (log / INDEX_NAME).write_bytes(edited((log / INDEX_NAME).read_bytes(), changes))

    assert survives(sound, spoil)["a"] == CURVE


@fuzz
@given(st.data(), any_json)
def test_an_index_of_the_wrong_shape_with_a_valid_checksum(sound, data, value):
    def spoil(log):
        node = saved = json.loads((log / INDEX_NAME).read_bytes().partition(b"\n")[2])
        while True:
            key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
            if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 3))):
                break
            node = node[key]
        node[key] = value
        body = json.dumps(saved).encode()
        (log / INDEX_NAME).write_bytes(index._header_of(body) + b"\n" + body)

    assert survives(sound, spoil)["a"] == CURVE


@pytest.mark.parametrize("length", [2**30, 2**63])
def test_a_record_that_claims_to_be_huge_allocates_nothing(tmp_path, warned, length):
    (tmp_path / "tfevents").write_bytes(framing.header_of(length) + struct.pack("<Q", 0))
    tracemalloc.start()
    try:
        assert vissl_tb.read_scalars(tmp_path) == {}
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()
    assert warned("at offset 0")

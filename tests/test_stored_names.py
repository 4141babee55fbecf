"""Spell out every name that is stored on disk, so that a rename in the code cannot change one."""

import json
import math
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import submitit
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import vissl_tb

from support.children import Child
from support.logs import event_files
from support.processes import PROGRAMS, ROOT

START = "host pid machine born csv again sound_tags since scheduler job_id world_size max_steps parent"
START += " restart rank start_ticks is_sub_run means_to_train counts_from_one"
START += (
    " named_step resumed_from tells_exit tells_saves cluster user_id array_task slurm_step gpu_count is_plain"
)
ATTEMPT = f"{START} started last_write start_step first_step last_step ended cause foreign first_write spent"
ATTEMPT += " folded folded_gap_sec at_exit last_point_at provenance exit_cause has_clock replaced_hparams"
ATTEMPT += " longest_pause_sec is_early_stop"
SPENT = "checkpoint_sec stalled_sec is_stalled step_size uses_gpu section_sec"
ALERT = "kind step ranks hosts message details attempt wall_time is_shared"
NOTES = {
    "start": START,
    "stop": "ended cause last_step at_exit is_early_stop",
    "provenance": "command stderr commit has_changes ends_at edited_at_startup packages sources",
    "shared_failure": "",
    "sums": "step step_size window totals",
    "hparams": "as_json replaces",
    "rewind": "by_tag start_step archive goes_on",
    "clock": "step",
    "saved": "step wall_time",
    "reopen": "",
    "thread": "name tags",
    "exit": "cause",
    "embedding": "tag",
    "hparams_call": "name",
    "spent": SPENT,
    "alert": ALERT,
    "sub_run": "name",
    "restated": "begins",
    "first_rewind": "",
}
LEDGER = (
    "attempts latest ceilings unordered sub_runs alerts spans end stride sound_tags is_restated summaries "
    "hparams_json hparams_calls saves threads non_scalar_tags has_sums started_over_at args_json"
)


def keys(names):
    return set(names.split())


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """A log with a sub-run, an alert, an archived run and a branch."""
    folder = tmp_path_factory.mktemp("stored")
    for start, branch in ((None, ""), (0, ""), (0, ""), (2, "other")):
        with vissl_tb.TensorboardHook(
            folder, log_frequency=1, csv=True, log_totals=True, branch=branch
        ) as hook:
            hook.on_start(start)
            hook.log_hparams({"time": time.time()})
            for step in range(start or 0, 4):
                hook.on_step(step, {"loss": 0.5, "other_loss": math.nan})
                hook.writer.add_scalars("group", {"a": 1.0}, step)
                hook.state_dict()

    def plain_script():
        for step in range(2):
            with vissl_tb.SummaryWriter(folder / "plain") as writer:
                writer.add_embedding(torch.eye(2), global_step=step)
                writer.add_hparams({"lr": 1}, {})
                ThreadPoolExecutor().submit(writer.add_scalar, "loss", 0.5, step).result()

    Child(plain_script).result()
    with pytest.raises(KeyError), vissl_tb.TensorboardHook(folder, job_id="failed") as hook:
        hook.on_start(0)
        raise KeyError
    return folder / "tb_logs" / "local"


def test_the_keys_of_each_kind_of_note(log):
    paths = [*event_files(log), *event_files(log / "other"), *event_files(log.parents[1] / "plain")]
    paths += event_files(log.with_name("failed"))
    events = [event for path in paths for event in LegacyEventFileLoader(str(path)).Load()]
    notes = [json.loads(event.session_log.msg) for event in events if event.session_log.msg]
    assert {note["vissl_tb"] for note in notes} == {4}
    found = {note["event"]: note.keys() - {"vissl_tb", "event"} for note in notes}
    assert found == {kind: keys(names) for kind, names in NOTES.items()}


def test_the_keys_and_positions_of_the_index(log):
    header, index = map(json.loads, (log / "vissl_tb.index").read_text().splitlines())
    assert (header.keys(), index.keys()) == ({"version", "crc32c"}, {"ledger", "extents"})
    ledger, (path,) = index["ledger"], event_files(log)
    assert ledger.keys() == keys(LEDGER)
    assert ledger["attempts"][-1].keys() == keys(ATTEMPT)
    assert ledger["attempts"][-1]["spent"].keys() == keys(SPENT)
    assert ledger["alerts"][-1].keys() == keys(ALERT)
    assert ledger["latest"]["loss"] == [3, 0.5]
    assert ledger["summaries"]["loss"][:10] == [0, 3, 4, 3, 0.5, 0.5, True, True, 0, True]
    assert ledger["spans"].keys() == {"closed", "low", "high"}
    size = path.stat().st_size
    end, _low, _high, tag_count, weight = ledger["spans"]["closed"][-1]
    assert (end, tag_count, weight) == ([path.name, size], len(ledger["latest"]), 1)
    ((name, whole_size, indexed_size, _fingerprint, is_sound),) = index["extents"]
    assert (name, whole_size, indexed_size, is_sound) == (path.name, size, size, True)


def test_the_names_of_files_and_the_keys_of_the_hooks_state(log, tmp_path):
    names = {path.name for path in log.iterdir()} - {path.name for path in event_files(log)}
    own = {f"vissl_tb.{suffix}" for suffix in ("index", "owner", "pulse", "csv-position")}
    assert names == own | {"csv", "earlier-1", "earlier-2", "group_a", "other"}
    state = vissl_tb.TensorboardHook(tmp_path).state_dict()
    assert json.loads(state["state"]) == {
        "version": 1,
        "job_id": None,
        "last_step": None,
        "clock": None,
        "branch": None,
        "written_tags": [],
    }


@pytest.mark.slow
def test_an_entry_point_that_an_earlier_release_submitted_still_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROGRAMS))
    monkeypatch.chdir(tmp_path)
    task = pickle.loads((ROOT / "tests" / "data" / "queued_job" / "entry_point.pkl").read_bytes())
    assert submitit.LocalExecutor(tmp_path).submit(task).result() == 1

"""Sub-runs and embeddings, which must cost the main log nothing."""

import errno
import os
import resource

import pytest
import torch

import vissl_tb

from support import children
from support.children import Child
from support.logs import curves
from support.processes import wait_for
from support.ramps import ramp


@pytest.mark.slow
def test_300_sub_runs_need_few_descriptors(tmp_path, log_dir):
    def main():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with vissl_tb.open_writer(tmp_path, start_step=0, timeout_sec=100) as writer:
            for step in range(3):
                writer.add_scalars("group", {f"key{index}": step for index in range(300)}, step)
                writer.add_scalar("loss", step, step)
                writer.flush()
                torch.save(step, tmp_path / "checkpoint")
        return children.warnings

    assert Child(main).result() == []
    assert curves(log_dir) == {"loss": ramp(3)}
    assert all(curves(log_dir / f"group_key{index}") == {"group": ramp(3)} for index in range(300))


def test_a_file_in_a_sub_runs_place_stops_only_that_one_until_it_is_gone(started, log_dir, warned):
    with started() as hook:
        wait_for(log_dir.exists)
        (log_dir / "group_a").touch()
        for step in range(3):
            hook.writer.add_scalars("group", {"a": step, "b": step}, step)
            hook.log(step, {"loss": step})
            hook.flush()
        assert (curves(log_dir), curves(log_dir / "group_b")) == ({"loss": ramp(3)}, {"group": ramp(3)})
        (log_dir / "group_a").unlink()
    assert curves(log_dir / "group_a") == {"group": ramp(3)}
    assert len(warned()) == len(warned("group_a")) == 1


def test_on_a_mount_with_no_rename_only_the_embedding_fails(started, log_dir, warned, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.ENOSYS, "no rename")

    monkeypatch.setattr(os, "replace", refuse)
    with started() as hook:
        for step in range(3):
            hook.writer.add_embedding(torch.eye(2), global_step=step)
            hook.log(step, {"loss": step})
            hook.flush()
    assert curves(log_dir) == {"loss": ramp(3)}
    assert len(warned()) == len(warned("embeddings")) == 1

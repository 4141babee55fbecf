import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch

import vissl_tb

from support.children import die, on_ranks
from support.logs import curves, event_files, histograms, raw_points
from support.processes import ROOT, isolated, run
from support.sharding import FSDP2_ON_CPUS


@pytest.mark.slow
@FSDP2_ON_CPUS
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_fsdp2_gpt_resumes_exactly(tmp_path, monkeypatch, device):
    ranks, backend = (2, "gloo") if device == "cpu" else (min(2, torch.cuda.device_count()), "nccl")
    if not ranks:
        pytest.skip("needs a CUDA GPU")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

    def train(name, kill_at=None):
        def main(rank):
            def on_step(hook, step, *arguments, **keywords):
                real(hook, step, *arguments, **keywords)
                if step == kill_at:
                    hook.flush()  # so that the abandoned steps are on disk
                    torch.distributed.barrier()
                    die()

            if device == "cuda":
                torch.cuda.set_device(rank)
                torch.use_deterministic_algorithms(True)
            real, vissl_tb.TensorboardHook.on_step = vissl_tb.TensorboardHook.on_step, on_step
            runpy.run_path(ROOT / "examples" / "fsdp2_gpt.py")["train"](
                tmp_path / name, 30, torch.device(device)
            )

        on_ranks(ranks, main, [-signal.SIGKILL if kill_at else 0] * ranks, backend)
        return tmp_path / name / "tb_logs" / "local"

    unbroken = train("unbroken")
    train("resumed", 17)
    resumed = train("resumed")
    found = curves(resumed)
    assert len(found["Training/Gradient_norm"]) == 30 and len(raw_points(resumed, "Training/Loss")) == 38
    assert found["Training/Loss"][-1][1] < found["Training/Loss"][0][1] - 0.5
    assert found == curves(unbroken)
    assert [(step, it.num) for step, it in histograms(resumed)["Gradients/head.weight"]][-1] == (25, 64 * 64)
    assert histograms(resumed) == histograms(unbroken)
    assert len(event_files(resumed)) == 1


@pytest.mark.slow
def test_the_ddp_loop_passes_the_drill(tmp_path):
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2"]
    job = [*torchrun, ROOT / "examples" / "train_ddp.py", "{dir}", "--steps=110"]
    drill = [sys.executable, "-m", "vissl_tb", "drill", "--kills=1", "--", *job]
    assert "resumes exactly: " in run(*isolated(), *drill, cwd=tmp_path).stdout

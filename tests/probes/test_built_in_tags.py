import pickle
import time

import pytest
import torch
from torch import nn

from vissl_tb import read_scalars
from vissl_tb.probes.speed import peak_tflops

from support.logs import accumulator, curves


def test_rates_and_eta_are_this_attempts(started, log_dir, monkeypatch):
    class Clock:
        now = 5000.0

        def perf_counter(self):
            return self.now

    monkeypatch.setattr(time, "perf_counter", (clock := Clock()).perf_counter)
    with started(800, max_steps=1000, log_frequency=10) as hook:
        for step in range(800, 811):
            clock.now += 2.0
            hook.on_step(step, batch_size=64, tokens=torch.tensor(1000))
    last = {tag: curve[-1] for tag, curve in read_scalars(log_dir).items() if tag.startswith("Speed/")}
    assert last == {
        "Speed/Batch_processing_time_ms": (810, 2000),
        "Speed/img_per_sec_per_gpu": (810, 32),
        "Speed/tokens_per_sec": (810, 500),
        "Speed/ETA_hours": (810, pytest.approx(189 * 2 / 3600)),
    }


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA H200", 989),
        ("NVIDIA H20", None),
        ("NVIDIA GB200", 2500),
        ("NVIDIA B200", 2250),
    ],
)
def test_peaks(name, peak):
    assert peak_tflops(name) == peak


def test_the_built_in_tags_of_a_model(started, log_dir):
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(18, 1))
    groups = [{"params": model[0].parameters(), "lr": 2**-20}, {"params": model[3].parameters()}]
    optimizer = torch.optim.SGD(groups, lr=0.5)
    images = torch.randn(4, 1, 3, 3)
    with started(0, model, optimizer, log_params_every_n_iters=2, activations_every_n_iters=2) as hook:
        for step in range(4):
            model(images).sum().backward()
            model.eval()(images + 100)
            model.train()
            pickle.dumps(model)
            hook.on_step(step)
    found, centre = curves(log_dir), model[0](images)[:, :, 1, 1].detach()
    assert found["Training/Learning_rate"][0] == (0, 2**-20)
    assert found["Training/Learning_rate_1"][3] == (3, 0.5)
    assert found["activations/0/mean"] == [(step, pytest.approx(centre.mean().item())) for step in (0, 2)]
    assert found["activations/0/spread"][0][1] == pytest.approx((centre - centre.mean()).abs().max().item())
    assert "activations/1/mean" not in found
    histograms = accumulator(log_dir)
    names = [name for name, _ in model.named_parameters()]
    assert set(histograms.Tags()["histograms"]) == {
        f"{k}/{n}" for k in ("Parameters", "Gradients") for n in names
    }
    assert [(it.step, it.histogram_value.num) for it in histograms.Histograms("Gradients/3.weight")] == [
        (0, 18),
        (2, 18),
    ]
    assert not nn.modules.module._global_forward_hooks


def test_names_lose_the_prefix_of_compile_but_not_a_users_own(started, log_dir):
    model = torch.compile(nn.ModuleDict({"module": nn.Linear(1, 1, bias=False)}), backend="eager")
    with started(0, model) as hook:
        hook.on_step(0)
    assert accumulator(log_dir).Tags()["histograms"] == ["Parameters/module.weight"]


def test_activations_that_cannot_be_seen_warn(started, warned):
    model = nn.Linear(1, 1).eval()
    with started(0, model, activations_every_n_iters=1) as hook:
        for step in range(2):
            model(torch.ones(1))
            hook.on_step(step)
    assert len(warned("no activation statistics")) == 1


@pytest.mark.parametrize("with_on_backward", [True, False])
def test_a_loop_that_clips_and_clears_before_on_step(started, log_dir, warned, with_on_backward):
    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with started(0, model, optimizer, log_norms_every_n_iters=1, log_params_every_n_iters=1) as hook:
        for step, size in enumerate((3.0, 500.0)):
            model(torch.tensor([size])).backward()
            if with_on_backward:
                hook.on_backward(step)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            hook.on_step(step)
    found = curves(log_dir)
    assert len(found["Training/Parameter_norm"]) == 2
    if with_on_backward:
        assert found["Training/Gradient_norm"] == [(0, 3), (1, 500)] and not warned()
        assert found["Training/Learning_rate"] == [(0, 1), (1, 0.5)]
        assert [it.histogram_value.max for it in accumulator(log_dir).Histograms("Gradients/weight")] == [
            3,
            500,
        ]
    else:
        assert dict(found["Training/Gradient_norm"]) == pytest.approx({0: 1, 1: 1}) and not warned()


def test_norms_with_no_model_warn(started, warned):
    started(log_norms_every_n_iters=1).close()
    assert len(warned("no model")) == 1

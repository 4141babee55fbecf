"""On a GPU. Times run through the device's last kernel. `--against` gives the ratios to a revision."""

import sys
from statistics import median

import torch
from torch import nn

import vissl_tb
from benchmarks.measuring import duration, seconds_of
from benchmarks.writers import TAGS

from support.logs import curves


def _gpt2(width=768):
    """The modules of GPT-2 124 M, with gradients."""
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    with torch.device("cuda"):
        model = nn.Sequential(nn.Embedding(50257, width), nn.Embedding(1024, width), nn.LayerNorm(width))
        for _ in range(12):
            layers = [nn.Linear(*shape) for shape in shapes]
            attention = nn.Sequential(*layers[:2], nn.Dropout(), nn.Dropout())
            mlp = nn.Sequential(*layers[2:], nn.GELU(), nn.Dropout())
            model.append(nn.Sequential(nn.LayerNorm(width), attention, nn.LayerNorm(width), mlp))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.02)
        parameter.grad = 1e-4 * torch.randn_like(parameter)
    return model


def _on_device(work, between=bool):
    times = []
    for step in range(9):
        torch.cuda.synchronize()
        times.append(seconds_of(lambda: (work(step), torch.cuda.synchronize())))  # noqa: B023
        between()
    return median(times[2:])


def _model_row(scratch, work, target, **options):
    model = _gpt2()
    tensors = [it.detach() for parameter in model.parameters() for it in (parameter, parameter.grad)]
    limit = _on_device(lambda _: torch._foreach_norm(tensors))
    with vissl_tb.TensorboardHook(scratch, job_id=work, **options) as hook:
        hook.on_start(0, model=model)
        ours = _on_device(hook.on_step, hook.flush)
    return (
        work,
        duration(ours),
        f"`_foreach_norm`: {duration(limit)}",
        f"{ours / limit:.3g}x the time",
        target,
    )


def gpu(scratch, steps=2000):
    if not torch.cuda.is_available():
        return
    metrics = dict(zip(TAGS, torch.rand(len(TAGS), device="cuda"), strict=True))
    with vissl_tb.TensorboardHook(scratch, job_id="job", log_frequency=1) as hook:
        hook.on_start(0)
        took = median(seconds_of(lambda: hook.on_step(step, metrics)) for step in range(steps))  # noqa: B023
    assert len(curves(hook.log_dir)[TAGS[0]]) == steps
    yield "`on_step` with 20 CUDA scalars", duration(took), "", duration(took), "half of dd948e8"
    work = "All histograms of GPT-2 124 M"
    yield _model_row(scratch, work, "5x; 25x faster than dd948e8", log_params_every_n_iters=1)
    sys.modules["triton"] = None
    for name in [name for name in sys.modules if name.startswith("vissl_tb") and name.endswith(".kernel")]:
        del sys.modules[name]
    yield _model_row(scratch, "The same without Triton", "4x faster than dd948e8", log_params_every_n_iters=1)
    yield _model_row(scratch, "All its norms", "1.5x", log_params_every_n_iters=0, log_norms_every_n_iters=1)

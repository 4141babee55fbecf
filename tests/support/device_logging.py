"""One way of logging from a device, for the stand-in and for CUDA."""

import torch

from support.logs import accumulator, curves


def log_from(device, hook):
    loss, count, weights = (
        device(it) for it in (torch.tensor([1.5]), torch.tensor(2**24 + 1), torch.arange(9.0))
    )
    small = device(torch.tensor(0.25, dtype=torch.bfloat16))
    yield
    for step in range(2):
        hook.on_step(step, {"loss": loss, "count": count, "small": small, "float": 3.0}, batch_size=count)
        hook.log(step, {"left_out": loss}, weight=small * 0)
        hook.writer.add_scalar("direct", loss, step)
        hook.writer.add_histogram("weights", weights, step)
        loss.add_(1)
        weights.add_(1)


def check(log_dir):
    found = curves(log_dir)
    assert found["loss"] == found["direct"] == [(0, 1.5), (1, 2.5)]
    assert (found["small"][0], found["float"][0], "left_out" in found) == ((0, 0.25), (0, 3), False)
    assert (log_dir / "csv" / "count.csv").read_text().endswith("1,16777217.0\n")
    histograms = [it.histogram_value for it in accumulator(log_dir).Histograms("weights")]
    assert [(it.min, it.max, it.num, it.sum) for it in histograms] == [(0, 8, 9, 36), (1, 9, 9, 45)]

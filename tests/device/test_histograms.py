import math

import numpy as np
import pytest
import torch

from vissl_tb.device import histograms

from support import stand_in
from support.logs import accumulator

generator = torch.Generator().manual_seed(0)
NORMAL = torch.randn(600_001, generator=generator)
TENSORS = {
    "normal": NORMAL,
    "wide": NORMAL * 10 ** (NORMAL.flip(0) * 7),
    "float64": NORMAL.double() * 1e100,
    "bfloat16": NORMAL.bfloat16(),
    "integers": (NORMAL * 1000).long(),
    "channels_last": NORMAL[:96_000].view(10, 6, 40, 40).contiguous(memory_format=torch.channels_last),
    "with_gaps": NORMAL[:600_000].view(2, -1)[:, 1:290_000],
    "with_nan": NORMAL.where(NORMAL < 1, math.nan).where(NORMAL > -2, -math.inf),
    "constant": torch.full((7,), -3.0),
    "lone": torch.tensor(2.0),
}


@pytest.mark.parametrize("name", TENSORS)
def test_counts_are_exact_and_buckets_are_fine(name):
    values = TENSORS[name].double().numpy().ravel()
    finite = np.sort(values[np.isfinite(values)])
    found = histograms.count_values([TENSORS[name]])
    assert found.poll()
    found = found[0].histogram()
    assert (sum(found.counts), found.non_finite) == (len(finite), len(values) - len(finite))
    assert found.moments[:2] == (finite[0], finite[-1])
    assert found.moments[2] == pytest.approx(finite.sum(), abs=1e-5 * np.abs(finite).sum())
    assert found.moments[3] == pytest.approx((finite**2).sum(), rel=1e-4)
    left, start = finite[0], 0
    for right, count in zip(found.limits, found.counts, strict=True):
        inside = finite[start : start + count]
        if count:
            assert left <= inside[0] and inside[-1] <= right
            assert right - left <= 0.125 * max(abs(left), abs(right)) or abs(right) < 1e-37
        left, start = right, start + count


@pytest.mark.parametrize("is_gpu", [True, False])
def test_the_device_algorithms_agree(monkeypatch, request, is_gpu):
    request.getfixturevalue("stream") if is_gpu else stand_in.stream.__init__()
    monkeypatch.setattr(histograms, "CHUNK_BYTES", 200_000)
    monkeypatch.setattr(histograms, "_MOST_ROW_BYTES", 300_000)
    found = histograms.count_values(map(stand_in.Remote, TENSORS.values()))
    assert found.poll()
    for ours, expected in zip(found, histograms.count_values(TENSORS.values()), strict=True):
        assert (ours.buckets.tolist(), ours.counts.tolist()) == (
            expected.buckets.tolist(),
            expected.counts.tolist(),
        )
        assert ours.moments[:2] == expected.moments[:2]


def test_dense_tensors_are_not_copied():
    tensor = TENSORS["channels_last"]
    assert {chunk.untyped_storage().data_ptr() for chunk in histograms.chunks(tensor, 1000)} == {
        tensor.data_ptr()
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("bins", ["tensorflow", 5])
def test_a_counted_tensor_can_still_be_freed_as_fsdp_does_it(started, log_dir, dtype, bins):
    parameter = torch.nn.Parameter(torch.ones(4, dtype=dtype))
    with started() as hook:
        hook.writer.add_histogram("weights", parameter, 0, bins=bins)
        assert parameter.untyped_storage().resizable()
    assert accumulator(log_dir).Histograms("weights")[0].histogram_value.sum == 4

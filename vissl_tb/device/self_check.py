"""Checks each fast way off the GPU against torch's own result, for `vissl-tb env --gpu`."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from vissl_tb.common.records import has_arrived
from vissl_tb.device.cuda import KERNEL, RING, TIMED_EVENTS, FastPath, first_line, gpu
from vissl_tb.device.histograms import count_values, counts_agree
from vissl_tb.device.values import read_metrics

_PATIENCE_SEC = 10
_HISTOGRAM_VALUES = 4_000_000


class CheckResult(NamedTuple):
    name: str
    passed: bool
    details: str  # what it costs, or what went wrong


class _Mismatch(Exception):
    """A result differs from torch's."""


def check_gpu(device: torch.device) -> Iterator[CheckResult]:
    """Run each check on this device. A path that `VISSL_TB_PLAIN_CUDA` has turned off is checked as it is."""
    checks: list[tuple[str, FastPath, Callable[[torch.device], str]]] = [
        ("Scalars", RING, _check_scalars),
        ("Histograms", KERNEL, _check_histograms),
        ("Timing", TIMED_EVENTS, _check_timing),
    ]
    for name, path, check in checks:
        was_on = path.is_on
        try:
            details = check(device)
        except Exception as error:
            yield CheckResult(name, False, str(error) if isinstance(error, _Mismatch) else first_line(error))
            continue
        if was_on and path.failure is not None:  # the slower way gave the result, so only a wrong one fails
            passed = "differs" not in path.failure
            yield CheckResult(name, passed, f"{path.name} is off ({path.failure}); {details}")
        else:
            yield CheckResult(name, True, details if was_on else f"{path.name} is turned off; {details}")


def _check_scalars(device: torch.device) -> str:
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64):
        on_host = torch.arange(20).to(dtype)
        metrics = {f"tag{index}": value for index, value in enumerate(on_host.to(device))}
        started = time.perf_counter()
        _, values = read_metrics(metrics)
        took = time.perf_counter() - started
        _wait_for(lambda values=values: has_arrived(values))  # type: ignore[misc]
        if list(values) != on_host.tolist():
            raise _Mismatch(f"{dtype} values arrived as {list(values)[:4]}..., and not as 0, 1, 2, 3")
    return f"20 values take {took * 1e6:.0f} µs of the calling thread"


def _check_histograms(device: torch.device) -> str:
    on_host = torch.randn(_HISTOGRAM_VALUES, generator=torch.Generator().manual_seed(0))
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        expected, on_device = count_values([on_host.to(dtype)])[0], on_host.to(dtype).to(device)
        for _ in range(2):  # the first result is torch's, and the second the kernel's
            started = time.perf_counter()
            counted = count_values([on_device])
            _wait_for(lambda counted=counted: has_arrived(counted))  # type: ignore[misc]
            took = time.perf_counter() - started
            if not counts_agree(counted[0], expected):
                raise _Mismatch(f"the counts of a {dtype} tensor differ from the CPU's")
    return f"4 M values take {took * 1e3:.1f} ms"


def _check_timing(device: torch.device) -> str:
    if not TIMED_EVENTS.is_on:
        return "there are no Speed/ tags"
    first = gpu.timed_event(device)
    _wait_for(first.query)
    started = time.perf_counter()
    time.sleep(0.2)
    recording = time.perf_counter()
    second = gpu.timed_event(device)
    took = time.perf_counter() - recording
    _wait_for(second.query)
    on_device, on_host = first.elapsed_time(second) / 1000, time.perf_counter() - started
    if not 0.5 * on_host < on_device < 2 * on_host:
        raise _Mismatch(f"two events are {on_device:.3f} s apart, where the host counts {on_host:.3f} s")
    return f"an event takes {took * 1e6:.0f} µs"


def _wait_for(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE_SEC
    while not condition():
        if time.monotonic() > deadline:
            raise _Mismatch(f"the result had not arrived after {_PATIENCE_SEC} s")
        time.sleep(0.0001)

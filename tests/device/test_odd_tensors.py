"""Tensors with no values, subclasses and `torch.compile` must not raise from any logging call."""

import argparse
import dataclasses
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from vissl_tb.device.values import read_hparams

from support.logs import accumulator, curves
from support.ramps import ramp
from support.writer_calls import CALLS


def freed(tensor):
    copy = tensor.clone()
    copy.untyped_storage().resize_(0)
    return copy


EMPTIED = {"meta": lambda it: it.to("meta"), "fake": FakeTensorMode().from_tensor, "freed": freed}


@pytest.mark.parametrize("kind", EMPTIED)
def test_a_tensor_with_no_values_is_skipped_with_one_warning(started, log_dir, warned, kind):
    empty = EMPTIED[kind](torch.tensor(1.0))
    with started() as hook:
        hook.on_step(0, {"bad": empty, "good": 0.0}, tokens=empty)
        hook.log(1, {"bad": empty, "good": torch.tensor(1.0)})
        hook.log(1, {"bad": 1.0}, weight=empty)
        hook.writer.add_scalar("bad", empty, 0)
        hook.writer.add_scalars("bad", {"a": empty}, 0)
        hook.writer.add_histogram("bad", empty, 0)
        hook.writer.add_hparams({"rate": empty}, {"bad": empty})
        for name, arguments in CALLS.items():
            if any(isinstance(it, torch.Tensor) for it in arguments):
                getattr(hook.writer, name)(
                    *[EMPTIED[kind](it) if torch.is_tensor(it) else it for it in arguments]
                )
    assert curves(log_dir) == {"good": ramp(2)}
    assert len(warned()) == len(warned("skipping 'tokens'")) == 1


def test_a_freed_parameter_costs_its_own_statistics_and_the_total(started, log_dir, warned):
    model = nn.Linear(4, 4)
    model(torch.ones(4)).sum().backward()
    model.weight.untyped_storage().resize_(0)
    with started(0, model, log_norms_every_n_iters=1) as hook:
        hook.on_step(0)
    assert "Parameters/bias" in accumulator(log_dir).Tags()["histograms"]
    assert {tag for tag in curves(log_dir) if "Parameter" in tag} == {"Parameter_norms/bias"}
    assert len(warned()) == len(warned("freed")) == 1


class Opaque(torch.Tensor):
    """Like a quantized weight, it allows hardly any operation."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        assert function.__name__ not in ("reshape", "mean", "to"), "not implemented"
        return super().__torch_function__(function, types, arguments, keywords or {})


def test_a_subclass_that_cannot_be_measured_costs_only_itself(started, log_dir, warned):
    model = nn.ModuleDict({"plain": nn.Linear(2, 2, bias=False), "odd": nn.Identity()})
    model["odd"].weight = nn.Parameter(torch.ones(2).as_subclass(Opaque), requires_grad=False)
    with started(0, model, activations_every_n_iters=1, log_params_gradients=False) as hook:
        model["odd"](model["plain"](torch.ones(2)).as_subclass(Opaque))
        hook.writer.add_histogram("odd", model["odd"].weight, 0)
        hook.on_step(0)
    assert accumulator(log_dir).Tags()["histograms"] == ["Parameters/plain.weight"]
    assert "activations/plain/mean" in curves(log_dir) and warned() == warned("not implemented") != []


@pytest.mark.slow
def test_every_call_works_inside_torch_compile(started, log_dir, warned):
    def train(step, value):
        with hook.section("all") if step else nullcontext():
            doubled = value * 2
        hook.on_step(step, {"stepped": doubled / 2})
        hook.log(step, {"logged": doubled / 2})
        hook.writer.add_scalar("added", doubled / 2, step)
        hook.writer.add_scalars("group", {"a": doubled / 2}, step)
        hook.writer.add_histogram("histogram", doubled, step)
        hook.writer.add_image("image", doubled.expand(1, 2, 2), step)
        hook.writer.add_text("text", "words", step)
        hook.flush()

    with started() as hook:
        run = torch.compile(train, backend="eager")
        for step in range(12):
            run(step, torch.tensor(float(step)))
    assert curves(log_dir) == dict.fromkeys(["stepped", "logged", "added"], ramp(12))
    assert len(accumulator(log_dir).Histograms("histogram")) == 12 and not warned()


def test_numpys_bfloat16(started, log_dir):
    half = np.array(0.5, pytest.importorskip("ml_dtypes").bfloat16)
    with started() as hook:
        hook.log(0, {"array": half, "scalar": half[()]})
        hook.writer.add_histogram("histogram", half, 0)
    assert curves(log_dir) == {"array": [(0, 0.5)], "scalar": [(0, 0.5)]}
    assert accumulator(log_dir).Histograms("histogram")[0].histogram_value.sum == 0.5


def test_namespaces_and_dataclasses_are_hyperparameters():
    optimizer = dataclasses.make_dataclass("Optimizer", ["lr"])(0.5)
    assert read_hparams(optimizer) == {"lr": 0.5}
    assert read_hparams(argparse.Namespace(optimizer=optimizer, name="a")) == {
        "optimizer/lr": 0.5,
        "name": "a",
    }

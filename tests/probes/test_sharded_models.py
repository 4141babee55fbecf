"""However a model is spread over real ranks, its histograms and norms are those of the plain one."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from vissl_tb import TensorboardHook
from vissl_tb.integrations._framework import FrameworkHook
from vissl_tb.probes import model as model_module

from support import children
from support.children import on_ranks
from support.logs import accumulator, curves, histograms
from support.sharding import FSDP2_ON_CPUS, DTensor, Partial, Replicate, Shard, distribute_tensor, fully_shard

OPTIONS = {"log_params_every_n_iters": 1, "log_norms_every_n_iters": 1, "timeout_sec": 30}


def plain_model():
    """Its numbers are such that every sum is exact. On 4 ranks, some shards of the last layer are empty."""
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4), nn.Linear(4, 1))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data = torch.randint(-8, 9, parameter.shape, generator=generator) / 4
    return model


def fsdp2(model, shape=(4,)):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def tensor_parallel(model):
    """Two replicas of two ranks each, which know nothing of one another."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))["tensor"]
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})


def fsdp1(model, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model[1] = FullyShardedDataParallel(model[1], device_id=torch.device("cpu"), **options)
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


WAYS = {
    "FSDP2": fsdp2,
    "HSDP": lambda model: fsdp2(model, (2, 2)),
    "tensor parallel": tensor_parallel,
    "FSDP1": fsdp1,
    "FSDP1 with its original parameters": lambda model: fsdp1(model, use_orig_params=True),
    "DDP": nn.parallel.DistributedDataParallel,
    "replicas with no wrapper": lambda model: model,
    "pipeline": lambda model: model,
}


def statistics(log_dir):
    found = histograms(log_dir)
    assert len(found) == 12 and all(len(curve) == 2 for curve in found.values())
    return found, curves(log_dir)


def train(folder, model, stage=None):
    with TensorboardHook(folder, **OPTIONS) as hook:
        hook.on_start(0, model=stage or model)
        for step in range(2):
            model.zero_grad()
            (model(torch.ones(2, 4)).sum() * (step + 1)).backward()
            if step:
                hook.on_backward(step)
            hook.on_step(step)
            hook.flush()
    return children.warnings


@pytest.mark.slow
@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=FSDP2_ON_CPUS) if way in ("FSDP2", "HSDP") else way for way in WAYS]
)
def test_the_result_is_the_plain_models(tmp_path, log_dir, way):
    def main(rank):
        model, worked, real = WAYS[way](plain_model()), [], model_module.ModelProbe.shards
        model_module.ModelProbe.shards = lambda probe: worked.append(real(probe)) or worked[-1]
        place = max(0, rank - 1)  # the first stage has two replicas
        stage = nn.ModuleDict({str(place): model[place]}) if way == "pipeline" else None
        return train(tmp_path, model, stage), [len(shards) for shards in worked]

    warnings, work = zip(*on_ranks(4, main), strict=True)
    assert warnings == ([],) * 4
    train(tmp_path / "plain", model := plain_model())
    counted, norms = statistics(log_dir)
    assert (counted, norms) == statistics(tmp_path / "plain" / "tb_logs" / "local")
    total = torch.nn.utils.clip_grad_norm_(model.parameters(), float("inf")).item()
    assert norms["Training/Gradient_norm"][1] == (1, pytest.approx(total))
    if way == "DDP":
        assert work[1:] == ([],) * 3
    if way == "replicas with no wrapper":
        assert work[1][-1] == 0


@pytest.mark.slow
def test_a_flush_at_an_epochs_end_covers_its_sharded_histograms(tmp_path, log_dir):
    def main(rank):
        with FrameworkHook(tmp_path, log_params_every_n_iters=-1) as hook:
            hook.on_start(0, model=fsdp2(plain_model(), (2,)))
            hook.on_step(0)
            hook.flush()
            dist.barrier()
            hook.on_epoch_end(0)
            hook.flush()
            return accumulator(log_dir).Histograms("Parameters/0.weight")[
                0
            ].histogram_value.num, children.warnings

    assert on_ranks(2, main) == [(32, [])] * 2


@pytest.mark.slow
def test_what_is_only_one_ranks_share_is_never_written(tmp_path, log_dir):
    def main(rank):
        mesh, model = init_device_mesh("cpu", (2,)), fsdp2(plain_model(), (2,))
        with TensorboardHook(tmp_path, **OPTIONS) as hook:
            hook.on_start(0, model=None if rank else model)
            hook.on_step(0, {"replicated": DTensor.from_local(torch.ones(1), mesh, [Replicate()])})
            hook.writer.add_histogram("shard", distribute_tensor(torch.ones(4), mesh, [Shard(0)]), 0)
            with pytest.raises(ValueError, match="not replicated"):
                hook.log(0, {"partial": DTensor.from_local(torch.ones(1), mesh, [Partial()])})
        return children.warnings

    assert [text.split()[2] for text in on_ranks(2, main)[0]] == ["the", "Parameter_norms/0.weight"]
    on_rank_0 = ["2.weight", "2.bias"]  # its one row
    assert accumulator(log_dir).Tags()["histograms"] == [f"Parameters/{name}" for name in on_rank_0]
    assert set(curves(log_dir)) == {"replicated", *(f"Parameter_norms/{name}" for name in on_rank_0)}

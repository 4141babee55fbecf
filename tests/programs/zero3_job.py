"""zero3_job.py FOLDER: the same model's statistics, plain and under ZeRO-3."""

import sys

import deepspeed
import torch

import vissl_tb


def log(name, model, **options):
    with vissl_tb.TensorboardHook(sys.argv[1], job_id=name, log_norms_every_n_iters=1, **options) as hook:
        hook.on_start(0, model=model)
        hook.on_backward(0)  # there are no gradients, which is no mistake here
        hook.on_step(0)


deepspeed.init_distributed("gloo")
model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1))  # odd sizes, so shards are padded
for parameter in model.parameters():
    parameter.data = torch.arange(1.0, parameter.numel() + 1).view_as(parameter)
if torch.distributed.get_rank() == 0:
    log("plain", model, standalone=True)
config = {
    "train_micro_batch_size_per_gpu": 2,
    "optimizer": {"type": "Adam", "params": {"torch_adam": True}},
    "zero_optimization": {"stage": 3},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
log("sharded", engine.module)

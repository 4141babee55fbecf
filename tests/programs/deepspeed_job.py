"""deepspeed_job.py FOLDER ENGINE KILL_AT"""

import os
import signal
import sys

import deepspeed
import torch
from deepspeed.pipe import PipelineModule

from vissl_tb.integrations.deepspeed import attach

folder, is_pipeline, kill_at = sys.argv[1], sys.argv[2] == "pipeline", int(sys.argv[3])
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
layers, loss_of = [torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)], torch.nn.functional.mse_loss
model = PipelineModule(layers, num_stages=1, loss_fn=loss_of) if is_pipeline else torch.nn.Sequential(*layers)
config = {
    "train_micro_batch_size_per_gpu": 2,
    "optimizer": {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}},
    "csv_monitor": {"enabled": True, "output_path": folder, "job_name": "theirs"},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
monitor = attach(engine, folder, follow_checkpoint=True)
engine.load_checkpoint(folder)

for step in range(engine.global_steps, 20):
    if step == kill_at:
        monitor.flush()  # so that the abandoned steps are on disk
        os.kill(os.getpid(), signal.SIGKILL)
    inputs, targets = torch.randn(2, 4, generator=torch.Generator().manual_seed(step)), torch.ones(2, 1)
    if is_pipeline:
        engine.train_batch(iter([(inputs, targets)]))
    else:
        engine.backward(loss_of(engine(inputs), targets))
        engine.step()
    engine.monitor.write_events([("Own/step", step, engine.global_samples)])
    if step % 5 == 4:
        engine.save_checkpoint(folder)

"""A whole training loop that resumes exactly, on GPUs or CPUs. Copy it, and replace the model and the data.

    torchrun --nproc-per-node=2 examples/train_ddp.py checkpoints
    vissl-tb drill -- torchrun --nproc-per-node=2 examples/train_ddp.py {dir}

It has DDP, gradient accumulation, mixed precision, clipping, a schedule, validation and a best checkpoint.
The numbered comments in `train` say why its steps are in that order.
"""

import argparse
import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import vissl_tb

FEATURES, CLASSES = 32, 10
MICRO_BATCH, ACCUMULATION = 16, 4  # on each rank
VALIDATE_EVERY, SAVE_EVERY = 50, 25


def datasets():
    """Make a training and a validation set of points around one centre for each class."""
    generator = torch.Generator().manual_seed(0)
    centres = torch.randn(CLASSES, FEATURES, generator=generator)
    labels = torch.randint(CLASSES, (5000,), generator=generator)
    inputs = centres[labels] + 2 * torch.randn(len(labels), FEATURES, generator=generator)
    return TensorDataset(inputs[:4096], labels[:4096]), TensorDataset(inputs[4096:], labels[4096:])


def loader_of(dataset, sampler):
    # A loader draws a seed whenever it starts. With a generator of its own, a resume in the middle of an
    # epoch does not shift the random numbers that dropout gets.
    return DataLoader(dataset, MICRO_BATCH, sampler=sampler, generator=torch.Generator())


def micro_batches(dataset, start_step):
    """Yield this rank's micro-batches for ever, from where `start_step` begins."""
    sampler = vissl_tb.ShardedSampler(len(dataset))
    loader = loader_of(dataset, sampler)
    epoch, done = divmod(start_step * ACCUMULATION, len(loader))
    while True:
        sampler.set_epoch(epoch, consumed=done * MICRO_BATCH * dist.get_world_size())
        yield from loader
        epoch, done = epoch + 1, 0


@torch.no_grad()
def validate(model, dataset, device):
    """Return the accuracy over all ranks' samples, with each counted once."""
    sampler = vissl_tb.ShardedSampler(len(dataset), shuffle=False, pad=False)
    correct = 0
    model.eval()
    for inputs, labels in loader_of(dataset, sampler):
        correct += (model(inputs.to(device)).argmax(dim=1) == labels.to(device)).sum()
    model.train()
    return vissl_tb.gather_and_merge({"correct": int(correct)}, sum)["correct"] / len(dataset)


def generator_module(device):
    """Return the module whose `get_rng_state` covers the random numbers that are drawn on this device."""
    return torch.cuda if device.type == "cuda" else torch


def all_random_states(device):
    """Collect each rank's random state, since only rank 0 writes the checkpoint."""
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, generator_module(device).get_rng_state())
    return states


def train(folder, steps, device):
    torch.manual_seed(dist.get_rank())  # DDP gives all ranks the weights of rank 0
    train_set, validation_set = datasets()
    layers = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, CLASSES))
    model = nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    scaler = torch.amp.GradScaler(device.type)
    hook = vissl_tb.TensorboardHook(folder, log_norms_every_n_iters=10, aggregate=["max"], log_totals=True)

    # 1. Load before on_start, which must know the first step. All that changes in training is in here.
    checkpointer = vissl_tb.AtomicCheckpointer(
        model, folder, optimizer=optimizer, schedule=schedule, scaler=scaler, hook=hook
    )
    saved = checkpointer.resume_or_load("")
    start_step, best = saved.get("next_step", 0), saved.get("best", 0.0)
    if len(saved.get("random_states", ())) == dist.get_world_size():
        generator_module(device).set_rng_state(saved["random_states"][dist.get_rank()])
    batches = micro_batches(train_set, start_step)

    # 2. The guard is outside the hook, so that the log is closed before the guard ends the process.
    with vissl_tb.PreemptionGuard() as guard, hook:
        hook.log_hparams({"lr": 3e-3, "accumulation": ACCUMULATION}, metrics=["Validation/accuracy"])
        hook.on_start(start_step, model=model, optimizer=optimizer, max_steps=steps)
        for step in range(start_step, steps):
            # 3. A step is one update of the weights. Add its micro-batches up, and log once.
            total_loss, samples = 0.0, 0
            for part in range(1, ACCUMULATION + 1):
                with hook.section("data"):
                    inputs, labels = (tensor.to(device) for tensor in next(batches))
                with nullcontext() if part == ACCUMULATION else model.no_sync():
                    with torch.autocast(device.type, torch.float16):
                        loss = nn.functional.cross_entropy(model(inputs), labels) / ACCUMULATION
                    scaler.scale(loss).backward()
                total_loss += loss.detach()  # no .item(), which would wait for the GPU
                samples += len(labels)

            # 4. Here the gradients are unscaled but not yet clipped, and the rate is still this step's.
            scaler.unscale_(optimizer)
            hook.on_backward(step)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            optimizer.zero_grad()
            hook.on_step(step, {"Training/Loss": total_loss}, batch_size=samples)

            # 5. Validate before saving. A resume does not redo a saved step, so a later point could be lost.
            is_last = step + 1 == steps
            if (step + 1) % VALIDATE_EVERY == 0 or is_last:
                accuracy = validate(model.module, validation_set, device)
                hook.log(step, {"Validation/accuracy": accuracy})
                if accuracy > best:
                    best = accuracy
                    checkpointer.save("best", resume_point=False)  # to keep, and never to resume from

            # 6. Save last. Every rank asks the guard at every step, and all get the same answer.
            must_stop = guard.should_stop()
            if must_stop or (step + 1) % SAVE_EVERY == 0 or is_last:
                states = all_random_states(device)
                checkpointer.save("latest", next_step=step + 1, best=best, random_states=states)
            if must_stop:
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    own_device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(own_device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    train(arguments.folder, arguments.steps, own_device)
    dist.destroy_process_group()

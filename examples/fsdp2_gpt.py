"""A small GPT under FSDP2 that resumes exactly, on GPUs or CPUs. It needs torch 2.6.

torchrun --nproc-per-node=2 examples/fsdp2_gpt.py checkpoints
"""

import argparse
import os
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import vissl_tb

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS = 64, 32, 64, 4, 2
BATCH, ACCUMULATION = 4, 2


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, text):
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, text.device)
        hidden = self.tokens(text) + self.places.weight
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(self.norm(hidden))

    def flops_per_token(self):
        """Forward and backward: 6 for each parameter but the embeddings', and attention's own."""
        parameters = sum(
            it.numel() for part in (self.blocks, self.norm, self.head) for it in part.parameters()
        )
        return 6 * parameters + 12 * LAYERS * WIDTH * LENGTH


def batches(step, device):
    """Counting in random strides. It depends on the step and the rank alone, so it has no state to save."""
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    first, stride = torch.randint(1, 8, (2, ACCUMULATION, BATCH, 1), generator=generator)
    return ((first + stride * torch.arange(LENGTH + 1)) % VOCABULARY).to(device, non_blocking=True)


def state_of(model, optimizer, hook):
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state, "hook": hook.state_dict()}


def saved_steps(folder):
    """A checkpoint is whole once it has its metadata, which is renamed into place last."""
    return sorted(int(path.parent.name) for path in folder.glob("steps/*/.metadata"))


def resume(folder, model, optimizer, hook):
    start_step = max(saved_steps(folder), default=0)
    if start_step:
        state = state_of(model, optimizer, hook)
        dcp.load(state, checkpoint_id=folder / "steps" / str(start_step))
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        hook.load_state_dict(state["hook"])
    return start_step


def save(folder, next_step, state):
    dcp.save(state, checkpoint_id=folder / "steps" / str(next_step))
    if dist.get_rank() == 0:
        for old in saved_steps(folder)[:-2]:
            shutil.rmtree(folder / "steps" / str(old))


def train(folder, steps, device):
    torch.manual_seed(0)
    model, mesh = GPT().to(device), init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    hook = vissl_tb.TensorboardHook(
        folder, log_frequency=1, log_params_every_n_iters=5, log_norms_every_n_iters=1
    )
    start_step = resume(folder, model, optimizer, hook)
    tokens = ACCUMULATION * BATCH * LENGTH
    flops = tokens * model.flops_per_token()

    with vissl_tb.PreemptionGuard() as guard, hook:
        hook.on_start(start_step, model=model, optimizer=optimizer, max_steps=steps)
        for step in range(start_step, steps):
            total = 0
            for part, text in enumerate(batches(step, device), start=1):
                model.set_requires_gradient_sync(part == ACCUMULATION)
                logits = model(text[:, :-1]).flatten(0, 1)
                loss = nn.functional.cross_entropy(logits, text[:, 1:].flatten()) / ACCUMULATION
                loss.backward()
                total += loss.detach()
            hook.on_backward(step)  # before clipping
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            hook.on_step(step, {"Training/Loss": total}, tokens=tokens, flops=flops)
            optimizer.zero_grad()

            stop = guard.should_stop()
            if stop or (step + 1) % 10 == 0:
                save(folder, step + 1, state_of(model, optimizer, hook))  # flushes the hook
            if stop:
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    own_device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(own_device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    train(arguments.folder, arguments.steps, own_device)
    dist.destroy_process_group()

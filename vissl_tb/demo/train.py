"""A training loop that resumes exactly, with its data and model. `vissl-tb launch` calls its `main`.

The data is scikit-learn's copy of the UCI handwritten digits, by E. Alpaydin and C. Kaynak.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import vissl_tb


def datasets() -> tuple[TensorDataset, TensorDataset]:
    """Return the training set and the test set. A sample is its index, an 8x8 image and its label."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    held_out = torch.arange(len(labels)) % 5 == 0
    train, test = (
        TensorDataset(torch.arange(int(part.sum())), images[part], labels[part])
        for part in (~held_out, held_out)
    )
    return train, test


def convnet() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def main(cfg: Any) -> None:
    torch.manual_seed(0)
    train_set, test_set = datasets()
    model = nn.parallel.DistributedDataParallel(convnet())
    optimizer = torch.optim.SGD(model.parameters(), lr=cfg.DEMO.LR, momentum=0.9)
    hook = vissl_tb.TensorboardHook.from_config(cfg)
    checkpointer = vissl_tb.AtomicCheckpointer(model, cfg.CHECKPOINT.DIR, optimizer=optimizer, hook=hook)
    start_step = checkpointer.resume_or_load("").get("next_step", 0)
    batches = training_batches(train_set, cfg.DEMO.BATCH_SIZE, start_step)

    with vissl_tb.PreemptionGuard() as guard, hook:
        hook.log_hparams(cfg.DEMO, metrics=["Testing/accuracy"])
        hook.on_start(start_step, model=model, optimizer=optimizer, max_steps=cfg.DEMO.STEPS)
        for step, (_, images, labels) in zip(range(start_step, cfg.DEMO.STEPS), batches, strict=False):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            hook.on_step(step, {"Training/Loss": loss}, batch_size=len(images))

            is_due = (step + 1) % cfg.DEMO.CHECKPOINT_EVERY == 0 or step + 1 == cfg.DEMO.STEPS
            if is_due:
                accuracy = evaluate(model.module, test_set, Path(cfg.CHECKPOINT.DIR, "predictions.csv"))
                hook.log(step, {"Testing/accuracy": accuracy})
            stop = guard.should_stop()
            if is_due or stop:
                checkpointer.save("latest", next_step=step + 1)  # flushes the hook
            if stop:
                break


def training_batches(dataset: TensorDataset, batch_size: int, start_step: int) -> Iterator[Any]:
    """Yield this rank's part of each global batch, from `start_step` on."""
    sampler = vissl_tb.ShardedSampler(len(dataset))
    loader = DataLoader(dataset, batch_size // vissl_tb.detect_ranks().world_size, sampler=sampler)
    steps_per_epoch = len(loader)
    epoch, steps_done = divmod(start_step, steps_per_epoch)
    while True:
        sampler.set_epoch(epoch, consumed=steps_done * batch_size)
        yield from loader
        epoch, steps_done = epoch + 1, 0


@torch.no_grad()
def evaluate(model: nn.Module, dataset: TensorDataset, predictions: Path) -> float:
    """Return the accuracy over all ranks' samples, each counted once, and write the predictions."""
    table = vissl_tb.SampleTable(predictions)
    sampler = vissl_tb.ShardedSampler(len(dataset), shuffle=False, pad=False)
    correct = 0
    model.eval()
    for indices, images, labels in DataLoader(dataset, 64, sampler=sampler):
        predicted = model(images).argmax(dim=1)
        correct += int((predicted == labels).sum())
        table.add(indices, label=labels, predicted=predicted)
    model.train()
    table.merge(expected=len(dataset))
    return float(vissl_tb.gather_and_merge({"correct": correct}, sum)["correct"] / len(dataset))

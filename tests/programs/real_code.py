"""real_code.py SUBJECT FOLDER [later|at_save]: real training code with its own logging.

Nothing here imports vissl_tb. The kill comes either well after a checkpoint, or 50 ms after it is whole.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch

subject, folder, kill = sys.argv[1], Path(sys.argv[2]), "".join(sys.argv[3:])
torch.set_num_threads(1)
torch.manual_seed(0)


def die_if(moment, is_due):
    if kill == moment and is_due:
        time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)


def data():
    inputs = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(inputs, torch.arange(40) % 6)


def mmengine():
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # its checkpoints hold its own classes
    from mmengine.evaluator import BaseMetric
    from mmengine.hooks import Hook
    from mmengine.model import BaseModel
    from mmengine.runner import Runner

    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 6)

        def forward(self, inputs, labels, mode):
            losses = torch.nn.functional.cross_entropy(self.layer(inputs), labels, reduction="none")
            return {"loss": losses.mean()} if mode == "loss" else losses.tolist()

    class MeanLoss(BaseMetric):
        default_prefix = "val"

        def process(self, batch, losses):
            self.results.extend(losses)

        def compute_metrics(self, results):
            return {"loss": sum(results) / len(results)}

    class Killer(Hook):
        priority = "LOWEST"

        def after_train_iter(self, runner, *arguments, **keywords):
            die_if("later", runner.iter == 36)

        def after_train_epoch(self, runner):
            die_if("at_save", runner.epoch == 2)

    loader = torch.utils.data.DataLoader(data(), batch_size=4)
    Runner(
        Model(),
        str(folder),
        loader,
        loader,
        train_cfg={"by_epoch": True, "max_epochs": 6},
        val_cfg={},
        val_evaluator=[MeanLoss()],
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}},
        resume=True,
        randomness={"seed": 0},
        log_level="ERROR",
        default_hooks={"logger": {"type": "LoggerHook", "interval": 1}},
        custom_hooks=[Killer()],
        log_processor={"window_size": 1},
        visualizer={"type": "Visualizer", "vis_backends": [{"type": "TensorboardVisBackend"}]},
    ).train()


def sb3():
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import CheckpointCallback
    from stable_baselines3.common.env_util import make_vec_env

    class Saver(CheckpointCallback):
        def _on_step(self):
            super()._on_step()
            die_if("at_save", self.num_timesteps == 320)
            die_if("later", self.num_timesteps == 450)
            return True

    environment = make_vec_env("CartPole-v1", seed=0)
    last = max(folder.glob("*.zip"), key=os.path.getmtime, default=None)
    options = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "seed": 0, "tensorboard_log": str(folder)}
    model = PPO.load(last, environment) if last else PPO("MlpPolicy", environment, **options)
    model.learn(640 - model.num_timesteps, Saver(160, str(folder)), reset_num_timesteps=not last)


def transformers():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 6)

        def forward(self, inputs, labels):
            return {"loss": torch.nn.functional.cross_entropy(self.layer(inputs), labels)}

    class Killer(TrainerCallback):
        def on_step_end(self, args, state, control, **keywords):
            die_if("later", state.global_step == 37)

        def on_save(self, args, state, control, **keywords):
            die_if("at_save", state.global_step == 20)

    rows = [{"inputs": inputs, "labels": label} for inputs, label in data()]
    arguments = TrainingArguments(
        str(folder),
        max_steps=60,
        per_device_train_batch_size=4,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=5,
        save_steps=20,
        report_to="tensorboard",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = Trainer(Model(), arguments, train_dataset=rows, eval_dataset=rows, callbacks=[Killer()])
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))


def ignite():
    from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
    from ignite.handlers import Checkpoint, DiskSaver, TensorboardLogger, global_step_from_engine
    from ignite.handlers.tensorboard_logger import WeightsScalarHandler
    from ignite.metrics import Accuracy

    model, loader = torch.nn.Linear(4, 6), torch.utils.data.DataLoader(data(), batch_size=4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = create_supervised_trainer(model, optimizer, torch.nn.CrossEntropyLoss())
    evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy()})
    parts = {"model": model, "optimizer": optimizer, "trainer": trainer}
    for path in sorted(folder.glob("checkpoint*.pt"), key=os.path.getmtime)[-1:]:
        Checkpoint.load_objects(parts, torch.load(path))
    with TensorboardLogger(log_dir=str(folder / f"logs-{time.time()}")) as logger:
        logger.attach_output_handler(trainer, Events.ITERATION_COMPLETED, "train", output_transform=float)
        logger.attach_opt_params_handler(trainer, Events.ITERATION_STARTED, optimizer)
        logger.attach(trainer, WeightsScalarHandler(model), Events.ITERATION_COMPLETED(every=5))
        epoch = global_step_from_engine(trainer)
        logger.attach_output_handler(evaluator, Events.COMPLETED, "val", "all", global_step_transform=epoch)
        trainer.on(Events.EPOCH_COMPLETED)(lambda: evaluator.run(loader))
        trainer.on(Events.EPOCH_COMPLETED(every=2))(Checkpoint(parts, DiskSaver(folder, require_empty=False)))
        trainer.on(Events.EPOCH_COMPLETED)(lambda: die_if("at_save", trainer.state.epoch == 2))
        trainer.on(Events.ITERATION_COMPLETED)(lambda: die_if("later", trainer.state.iteration == 37))
        trainer.run(loader, max_epochs=6)


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(log_with="tensorboard", project_dir=str(folder), cpu=True)
    accelerator.init_trackers("project", config={"lr": 0.1})
    model, (inputs, labels) = torch.nn.Linear(4, 6), data().tensors
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    saved = max((int(path.name[5:]) for path in folder.glob("step_*")), default=0)
    if saved:
        accelerator.load_state(folder / f"step_{saved}")
    for step in range(saved + 1, 61):
        optimizer.zero_grad()
        accelerator.backward(loss := torch.nn.functional.cross_entropy(model(inputs), labels))
        optimizer.step()
        accelerator.log({"loss": loss.item(), "norm": model.weight.norm().item()}, step)
        accelerator.log({"loss_by_tokens": loss.item()}, 4096 * step)
        if step % 10 == 0:
            accelerator.log({"val": loss.item()}, step // 10)
        if step % 20 == 0:
            accelerator.save_state(folder / f"step_{step}")
        die_if("at_save", step == 20)
        die_if("later", step == 37)
    accelerator.end_training()


globals()[subject]()

"""real_searches.py folds|optuna|ray|skrl|tianshou FOLDER [kill]: scripts that are not just one training.

Nothing here imports vissl_tb.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch.utils.tensorboard import SummaryWriter

subject, folder, is_killed = sys.argv[1], Path(sys.argv[2]), bool(sys.argv[3:])
folder.mkdir(exist_ok=True)
torch.set_num_threads(1)
torch.manual_seed(0)


def die_if(is_due):
    if is_killed and is_due:
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)


def folds():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import TensorBoardLogger

    class Model(lightning.LightningModule):
        def __init__(self, fold):
            super().__init__()
            self.fold, self.weight = fold, torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            die_if(self.fold == 2 and self.global_step == 27)
            self.log("loss", loss := (self.weight - self.fold - 2) ** 2)
            return loss

        def validation_step(self, batch):
            self.log("val", self.weight)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    data = torch.utils.data.DataLoader(torch.zeros(10))
    for fold in range(4):
        own = folder / f"fold{fold}"
        if not (own / "done").exists():
            last, logger = own / "last.ckpt", TensorBoardLogger(folder, own.name, default_hp_metric=False)
            saver = ModelCheckpoint(own, save_last=True, enable_version_counter=False)
            options = {"log_every_n_steps": 1, "enable_progress_bar": False, "accelerator": "cpu"}
            trainer = lightning.Trainer(max_epochs=4, logger=logger, callbacks=saver, **options)
            trainer.fit(Model(fold), data, data, ckpt_path=last if last.exists() else None)
            (own / "done").touch()


def optuna():
    import optuna

    def objective(trial):
        rate = trial.suggest_int("rate", 1, 4)
        saved = folder / f"rate{rate}.json"
        with SummaryWriter(folder / "runs" / f"trial-{trial.number}") as writer:
            for step in range(json.loads(saved.read_text()) if saved.exists() else 0, 40):
                die_if(rate == 3 and step == 27)
                writer.add_scalar("loss", rate / (step + 1), step)
                if step % 10 == 9:
                    writer.add_scalar("val", rate, step // 10)
                    saved.write_text(str(step + 1))
        return rate

    study = optuna.create_study(storage=f"sqlite:///{folder}/db", study_name="rates", load_if_exists=True)
    done = {trial.params["rate"] for trial in study.trials if trial.value is not None}
    for rate in sorted({1, 2, 3, 4} - done):
        study.enqueue_trial({"rate": rate})
        study.optimize(objective, n_trials=1)


def ray():
    import psutil
    import ray
    from ray import tune

    def trainable(config):
        import tempfile

        checkpoint = tune.get_checkpoint()
        for step in range(int(Path(checkpoint.path, "step").read_text()) if checkpoint else 0, 30):
            time.sleep(0.15)
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, "step").write_text(str(step + 1))
                saved = tune.Checkpoint.from_directory(scratch) if step % config["every"] == 0 else None
                tune.report({"loss": config["every"] / (step + 1), "score": step}, checkpoint=saved)

    class Killer(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            # A restored search has this callback from its pickle, with the old globals.
            if sys.argv[3:] and all(it.last_result.get("score", 0) >= 18 for it in trials):
                for child in psutil.Process().children(recursive=True):
                    child.kill()
                die_if(True)

    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0", TUNE_GLOBAL_CHECKPOINT_S="0.1", TUNE_DISABLE_SIGINT_HANDLER="1"
    )
    ray.init(num_cpus=4, include_dashboard=False, _node_ip_address="127.0.0.1")
    space, path = {"every": tune.grid_search([5, 7, 8, 11])}, str(folder / "search")
    if tune.Tuner.can_restore(path):
        tune.Tuner.restore(path, trainable, param_space=space, resume_errored=True).fit()
    else:
        config = tune.RunConfig("search", str(folder), callbacks=[Killer()], verbose=0)
        tune.Tuner(trainable, param_space=space, run_config=config).fit()


def skrl():
    """Only its own writer, which stands on TensorBoard's `EventFileWriter`."""
    from skrl.utils.tensorboard import SummaryWriter

    saved, writer = folder / "step", SummaryWriter(log_dir=str(folder / "runs" / str(time.time())))
    for step in range(int(saved.read_text()) if saved.exists() else 100, 4100, 100):
        die_if(step == 2700)
        for name in ("Policy loss", "Value loss", "Entropy loss"):
            writer.add_scalar(tag=f"Loss / {name}", value=1 / step, timestep=step)
        if step % 1000 == 0:
            saved.write_text(str(step + 100))
    writer.close()


def tianshou():
    import gymnasium
    from tianshou.algorithm import DQN
    from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Collector, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.trainer import OffPolicyTrainerParams
    from tianshou.utils import TensorboardLogger
    from tianshou.utils.net.common import Net

    def environments():
        return DummyVectorEnv([lambda: gymnasium.make("CartPole-v1")])

    steps = []

    def before_step(epoch, step):
        steps.append(step)
        die_if(step >= 550)

    net, space = Net(state_shape=(4,), action_shape=2, hidden_sizes=[8]), gymnasium.spaces.Discrete(2)
    algorithm = DQN(
        policy=DiscreteQLearningPolicy(model=net, action_space=space), optim=AdamOptimizerFactory()
    )
    has_log = (folder / "log").exists()
    parameters = OffPolicyTrainerParams(
        training_collector=Collector(algorithm, environments(), VectorReplayBuffer(1000, 1)),
        test_collector=Collector(algorithm, environments()),
        max_epochs=4,
        epoch_num_steps=200,
        collection_step_num_env_steps=10,
        test_step_num_episodes=1,
        update_step_num_gradient_steps_per_sample=0.1,
        logger=TensorboardLogger(SummaryWriter(str(folder / "log")), 10, 1, 1, save_interval=1),
        save_checkpoint_fn=lambda *counters: "",
        training_fn=before_step,
        resume_from_log=True,
        show_progress=False,
    )
    algorithm.run_training(parameters)
    assert steps[0] == 400 * has_log


globals()[subject]()

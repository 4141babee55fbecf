"""lightning_job.py FOLDER DEVICES KILL_AT LOGGER"""

import os
import signal
import sys

import lightning
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader

from vissl_tb.integrations.lightning import TensorboardLogger

folder, devices, kill_at, kind = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]


class Model(lightning.LightningModule):
    def __init__(self, width=4):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(width, 1)

    def configure_model(self):
        if kind == "sharded" and not hasattr(self.layer, "unshard"):
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        if self.global_step == kill_at:
            self.logger.experiment.flush()  # so that the abandoned steps are on disk
            self.trainer.strategy.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        loss = (self.layer(batch) - 1).square().mean()
        self.log("train/loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("val/loss", self.layer(batch).mean(), on_step=True, on_epoch=True, sync_dist=True)

    def test_step(self, batch):
        self.log("test/loss", self.layer(batch).mean(), sync_dist=True)

    def on_validation_epoch_end(self):
        if self.trainer.sanity_checking:
            self.logger.experiment.add_text("sanity", "checked", 0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


torch.manual_seed(0)
data = torch.randn(10 * 2 * devices, 4)
if kind == "stock":
    logger = TensorBoardLogger(folder, name="tb_logs", version="stock", default_hp_metric=False)
else:
    logger = TensorboardLogger(folder, log_params_every_n_iters=-1, follow_checkpoint=True)
trainer = lightning.Trainer(
    accelerator="cpu",
    default_root_dir=folder,
    devices=devices,
    strategy=ModelParallelStrategy(devices, 1) if kind == "sharded" else "ddp" if devices > 1 else "auto",
    max_epochs=4,
    log_every_n_steps=2,
    limit_val_batches=3,
    logger=logger,
    callbacks=[ModelCheckpoint(folder, save_last=True), LearningRateMonitor()],
    enable_progress_bar=False,
)
assert kind == "stock" or trainer.log_dir == str(logger.log_dir)
last = os.path.join(folder, "last.ckpt")
model = Model()
trainer.fit(model, DataLoader(data, 2), DataLoader(data, 2), ckpt_path=last if os.path.exists(last) else None)
trainer.test(model, DataLoader(data, 2), verbose=False)

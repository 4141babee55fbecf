"""A model whose curves do not depend on its batches, since Lightning does not resume a loader."""

import lightning
import torch
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self, scale: float = 1.0):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.tensor(scale))
        self.example_input_array = torch.ones(1)
        self.mid_step = lambda step: None

    def forward(self, inputs):
        return self.weight * inputs

    def training_step(self, batch):
        self.log("loss", loss := self.weight.square())
        return loss

    def on_before_zero_grad(self, optimizer):
        self.mid_step(self.global_step)

    def validation_step(self, batch):
        self.log("val", self.weight.detach(), on_step=True, on_epoch=True)

    def test_step(self, batch):
        self.log("test", self.weight.detach())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)

    def train_dataloader(self):
        return DataLoader(range(10))

    def val_dataloader(self):
        return DataLoader(range(2))

    test_dataloader = val_dataloader

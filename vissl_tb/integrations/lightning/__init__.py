"""A Lightning logger, in place of `TensorBoardLogger`."""

from vissl_tb.integrations.lightning.logger import TensorboardLogger

__all__ = ["TensorboardLogger"]

TensorboardLogger.__module__ = __name__  # LightningCLI saves the class's path in its configs

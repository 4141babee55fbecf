"""Lightning, under whichever of its two names is installed."""

from typing import TYPE_CHECKING

from vissl_tb.integrations._framework import importing

if TYPE_CHECKING:
    import lightning.pytorch as pl
else:
    with importing("lightning"):
        try:
            import lightning.pytorch as pl
        except ModuleNotFoundError:
            import pytorch_lightning as pl

__all__ = ["pl"]

"""Programs that both the checker and real Lightning are given. Those with a mark raise."""

from pathlib import Path

PRELUDE = """\
import torch
import lightning.pytorch as L
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
class Base(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(()))
    def training_step(self, batch, batch_idx):
        return (self.w * batch).sum()
    def validation_step(self, batch, batch_idx):
        pass
    def test_step(self, batch, batch_idx):
        pass
    def predict_step(self, batch, batch_idx):
        pass
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)
"""

_PARTS = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").split("=== ")[1:]
SNIPPETS = {title: PRELUDE + code for title, code in (part.split("\n", 1) for part in _PARTS)}

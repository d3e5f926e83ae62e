import pytorch_lightning as pl
import torch


class Regressor(pl.LightningModule):
    def __init__(self, optimizer, metrics):
        super().__init__()
        self.layer, self.optimizer, self.metrics = torch.nn.Linear(1, 1), optimizer, metrics

    def step(self, batch, prefix):
        output = self.layer(batch)
        self.log_dict({f"{prefix}/{name}": f(output, batch) for name, f in self.metrics.items()})
        return (output - batch).pow(2).mean()

    def training_step(self, batch, batch_idx):
        return self.step(batch, "train")

    def validation_step(self, batch, batch_idx):
        self.step(batch, "val")

    def configure_optimizers(self):
        return self.optimizer(self.parameters())

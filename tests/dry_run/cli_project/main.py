import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI


class FromYaml(L.LightningModule):
    def __init__(self, name: str = "loss"):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch, batch_idx):
        return self.layer(batch).pow(2).mean()

    def validation_step(self, batch, batch_idx):
        self.log(f"val_{self.hparams.name}", self.layer(batch).pow(2).mean(), sync_dist=True)


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(10_000, 1))

    val_dataloader = train_dataloader


if __name__ == "__main__":
    LightningCLI(FromYaml, Data)

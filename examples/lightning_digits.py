"""An ordinary Lightning script and one more line. The energy curves appear beside the loss: tensorboard --logdir ."""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import e2am_track as e2am

e2am.autolog(project="digits")


class Digits(L.LightningModule):
    def __init__(self, width=128, learning_rate=3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_acc", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.learning_rate)


L.seed_everything(0)
pixels, labels = load_digits(return_X_y=True)
train, validation = random_split(TensorDataset(torch.tensor(pixels / 16).float(), torch.tensor(labels)), [0.8, 0.2])
trainer = L.Trainer(max_epochs=5, log_every_n_steps=15)
trainer.fit(Digits(), DataLoader(train, batch_size=32, shuffle=True), DataLoader(validation, batch_size=256))

"""Small seeded problems for the Trainer and the adapters."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

QUIET = {"reports": False, "silent": True}
BARE_LIGHTNING = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


def network(outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, outputs))


def points(rows=50, classes=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 8, generator=generator)
    return x, (x[:, :classes] + 0.5 * torch.randn(rows, classes, generator=generator)).argmax(1)


def loader(*tensors, batch_size=8, **options):
    return DataLoader(TensorDataset(*(tensors or points())), batch_size, **options)


def weights(model):
    return torch.cat([each.detach().flatten().double() for each in model.state_dict().values()])


class Classifier:
    """The methods of a LightningModule, for either package's base."""

    def __init__(self, each_step=None):
        super().__init__()
        self.net, self.each_step = network(), each_step

    def training_step(self, batch):
        if self.each_step:
            self.each_step(self.global_step)
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        x, y = batch
        self.log("val_acc", self.net(x).argmax(1).eq(y).float().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

"""The same seeded training through each way in."""

import torch
from torch.utils.data import DataLoader, TensorDataset

import e2am_track as e2am
from e2am_track.trainer import Callback

WAYS = ("monitor", "autolog", "Trainer")
STEPS = 12


def train_through(way, each_step=lambda step: None, loader_options=None, **settings):
    """Returns the weights. `way` None measures nothing. `each_step` is called after every step, counted from 1."""
    generator = torch.Generator().manual_seed(0)
    data = TensorDataset(
        torch.randn(4 * STEPS, 8, generator=generator), torch.randint(2, (4 * STEPS,), generator=generator)
    )
    loader, model = DataLoader(data, batch_size=4, **loader_options or {}), torch.nn.Linear(8, 2)
    torch.nn.init.normal_(model.weight, generator=generator)
    torch.nn.init.zeros_(model.bias)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    settings = {"interval_s": 0.02, "silent": True} | settings

    def loop():
        for step, (inputs, labels) in enumerate(loader, 1):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            each_step(step)

    class EachStep(Callback):
        def on_batch_end(self, trainer, batch, loss):
            each_step(batch + 1)

    if way == "Trainer":
        e2am.Trainer(model, optimizer, loader, device="cpu", callbacks=[EachStep()], **settings).fit()
    elif way == "monitor":
        with e2am.monitor(**settings):
            loop()
    elif way == "autolog":
        e2am.autolog(**settings)
        loop()
        e2am.autolog(disable=True)
    else:
        loop()
    return model.weight.tolist()

"""One line puts energy and carbon into a W&B run. This one is offline, so it needs no account.

Afterwards: e2am report wandb --out report
"""

import torch
import wandb

import e2am_track as e2am

e2am.autolog(country="FR")

torch.manual_seed(0)
torch.set_num_threads(1)  # more only slow down a model this small
inputs = torch.randn(2048, 16)
labels = (inputs[:, 0] * inputs[:, 1] > 0).long()
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))

with wandb.init(project="e2am-example", name="mlp", mode="offline", config={"lr": 0.01}) as run:
    optimizer = torch.optim.Adam(model.parameters(), lr=run.config.lr)
    for step in range(3000):
        batch = torch.randint(1536, (256,))
        loss = torch.nn.functional.cross_entropy(model(inputs[batch]), labels[batch])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 49:
            with torch.no_grad():
                accuracy = (model(inputs[1536:]).argmax(1) == labels[1536:]).float().mean().item()
            run.log({"loss": loss.item(), "val_accuracy": accuracy}, step=step)

stored = e2am.load("wandb")[-1]
print(f"Read back from W&B: {stored.energy_j:.1f} J for an accuracy of {stored.quality:.2f}")

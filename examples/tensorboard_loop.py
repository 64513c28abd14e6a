"""One line puts energy and carbon beside a SummaryWriter's curves, and totals into the HParams table.

Afterwards: tensorboard --logdir runs, or e2am leaderboard runs
"""

import torch
from torch.utils.tensorboard import SummaryWriter

import e2am_track as e2am

e2am.autolog(country="FR", interval_s=0.1)

torch.manual_seed(0)
torch.set_num_threads(1)  # more only slow down a model this small
inputs = torch.randn(2048, 16)
labels = (inputs[:, 0] * inputs[:, 1] > 0).long()

for width in (8, 128):
    model = torch.nn.Sequential(torch.nn.Linear(16, width), torch.nn.ReLU(), torch.nn.Linear(width, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with SummaryWriter(f"runs/width-{width}") as writer:
        e2am.active_run().log_params({"width": width})
        for step in range(500):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(inputs[:1536]), labels[:1536])
            loss.backward()
            optimizer.step()
            if step % 20 == 19:
                with torch.no_grad():
                    accuracy = (model(inputs[1536:]).argmax(1) == labels[1536:]).float().mean()
                writer.add_scalar("loss", loss.item(), step)
                writer.add_scalar("val_accuracy", accuracy, step)

for stored in e2am.load("runs"):
    print(f"{stored.run_name}: {stored.energy_j:.1f} J for an accuracy of {stored.quality:.2f}")

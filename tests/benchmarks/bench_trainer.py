"""What the Trainer and the adapters add to a step of about 3 ms, and autolog to a tiny scikit-learn fit.

Both sides of a comparison run in forked processes that take turns on one core, so a busy machine slows them alike.
What the training thread pays is the median difference in CPU time between neighbouring turns. Our background threads
run on while a side waits, so their mean is halved.
"""

import contextlib
import io
import logging
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from importlib import import_module

import torch
from torch import nn

import e2am_track as e2am

TURNS, WARM_UP_TURNS, STEPS_A_TURN = 150, 30, 8
QUIET = {"reports": False, "silent": True}


def taking_turns(connection, item):
    """Gives the item again and again, and waits for its turn every few times."""
    for _ in range(TURNS):
        connection.recv()
        started_s = time.thread_time()
        yield from [item] * STEPS_A_TURN
        connection.send(((time.thread_time() - started_s) / STEPS_A_TURN, time.process_time() - time.thread_time()))


class Batches:
    def __init__(self, connection, shape=lambda x, y: [x, y]):
        self.connection, self.batch = connection, shape(torch.randn(128, 784), torch.randint(10, (128,)))

    def __len__(self):
        return TURNS * STEPS_A_TURN + 1  # or a framework would not come back for more, and the last turn not end

    def __iter__(self):
        yield from taking_turns(self.connection, self.batch)
        yield self.batch


def network():
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))


def bare_loop(connection):
    model, data = network(), Batches(connection)
    optimizer = torch.optim.Adam(model.parameters(), 1e-6)
    for x, y in data:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()


class Terminal(io.StringIO):
    def isatty(self):
        return True


def our_trainer(connection):
    model, data = network(), Batches(connection)
    options = {"budget_wh": 1000, "early_stopping_patience": 3, "sinks": ["tensorboard"], "reports": False}
    with contextlib.redirect_stderr(Terminal()):
        e2am.Trainer(model, torch.optim.Adam(model.parameters(), 1e-6), data, **options).fit()


def lightning(connection):
    import lightning.pytorch as pl

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch):
            self.log("train_loss", loss := nn.functional.cross_entropy(self.net(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-6)

    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    pl.Trainer(max_epochs=1, accelerator="cpu", **dict.fromkeys(off, False)).fit(Model(), Batches(connection))


def transformers(connection):
    from transformers import Trainer, TrainingArguments

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, x, labels):
            return {"loss": nn.functional.cross_entropy(self.net(x), labels)}

    data = Batches(connection, lambda x, y: {"x": x, "labels": y})
    options = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    trainer = Trainer(Model(), TrainingArguments("out", num_train_epochs=1, learning_rate=1e-6, **options))
    trainer.get_train_dataloader = lambda: data
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()


def tiny_fits(connection):
    from sklearn.preprocessing import StandardScaler

    for rows in taking_turns(connection, torch.randn(100, 10).numpy()):
        StandardScaler().fit(rows)


def serve(connection, work, way):
    torch.manual_seed(0)
    if way == "autolog":
        e2am.autolog(**QUIET)
    with e2am.monitor(**QUIET) if way == "monitor" else contextlib.nullcontext():
        work(connection)


def compare(*sides):
    """Seconds a step on the first side, and how many more on the second's training thread and in its background."""
    fork = multiprocessing.get_context("fork")
    pipes = [fork.Pipe() for _ in sides]
    processes = [fork.Process(target=serve, args=(pipe[1], *side)) for pipe, side in zip(pipes, sides, strict=True)]
    for process in processes:
        process.start()
    turns = [[ours.send(None) or ours.recv() for ours, _ in pipes] for _ in range(TURNS)][WARM_UP_TURNS:]
    for process in processes:
        process.join()
    steps = (len(turns) - 1) * STEPS_A_TURN
    background_s = [(last[1] - first[1]) / steps for first, last in zip(turns[0], turns[-1], strict=True)]
    added_s = statistics.median(second[0] - first[0] for first, second in turns)
    return statistics.median(first[0] for first, _ in turns), added_s, (background_s[1] - background_s[0]) / 2


CASES = [
    ("A bare loop, against another (the noise)", (bare_loop, None), (bare_loop, None)),
    ("`monitor`, against a bare loop", (bare_loop, None), (bare_loop, "monitor")),
    ("The Trainer with everything on, against a bare loop", (bare_loop, None), (our_trainer, None)),
    ("Lightning with autolog, against without", (lightning, None), (lightning, "autolog")),
    ("Lightning's adapter alone, against `monitor`", (lightning, "monitor"), (lightning, "autolog")),
    ("transformers with autolog, against without", (transformers, None), (transformers, "autolog")),
    ("transformers' adapter alone, against `monitor`", (transformers, "monitor"), (transformers, "autolog")),
    ("`StandardScaler().fit` on 100 rows, with autolog", (tiny_fits, None), (tiny_fits, "autolog")),
]


def main():
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name in ("lightning.pytorch", "transformers.trainer", "sklearn.preprocessing"):
        import_module(name)
    print("| Case | Step | Training thread | Background | Together |\n|---|---|---|---|---|")
    for label, *sides in CASES:
        if all(word in label for word in sys.argv[1:]):
            step_s, *added_s = compare(*sides)
            added = " | ".join(f"{round(each * 1e6):+d} µs" for each in added_s)
            print(f"| {label} | {step_s * 1e3:.2f} ms | {added} | {sum(added_s) / step_s:+.1%} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()

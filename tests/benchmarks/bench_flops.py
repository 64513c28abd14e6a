"""What counting adds to a training step, and how close a run with many sequence lengths comes to a full count.

Each counter trains its own copy in a forked process. They take turns on one core, so a busy machine slows all alike.
FLOPpy gets a row if `floppy` can be imported; it is GPL-licensed, so keep it in another folder, on PYTHONPATH.
"""

import contextlib
import gc
import io
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import warnings
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import e2am_track as e2am
from tests.profiler.support import llama, unfused


@contextlib.contextmanager
def floppy(model, optimizer):
    from floppy import FLOPpyTracker

    with FLOPpyTracker(run_name="bench") as tracker:
        tracker.run(model=model, optimizer=optimizer)
        yield


COUNTERS = {
    "none": lambda model, optimizer: contextlib.nullcontext(),
    "none (the noise)": lambda model, optimizer: contextlib.nullcontext(),
    "e2am-track": lambda model, optimizer: e2am.monitor(sinks=[], reports=False),
    "FlopCounterMode": lambda model, optimizer: FlopCounterMode(display=False),
} | ({"FLOPpy": floppy} if find_spec("floppy") else {})


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def predict_next(model, ids):
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss


def serve(connection, counter, model, loss_of, turns):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0)
    quiet = io.StringIO()
    with (
        contextlib.redirect_stdout(quiet),
        contextlib.redirect_stderr(quiet),
        COUNTERS[counter](model, optimizer) as run,
    ):
        while (turn := connection.recv()) is not None:
            times = []
            for batch in turns[turn]:
                start = time.thread_time()
                optimizer.zero_grad()
                loss_of(model, batch).backward()
                optimizer.step()
                times.append(time.thread_time() - start)
            connection.send(statistics.median(times))
    connection.send(run.result.forward_flops + run.result.backward_flops if counter == "e2am-track" else None)


def race(counters, model, loss_of, turns):
    """Each counter's CPU seconds a step in each turn, and the model FLOPs that we counted."""
    gc.collect()
    gc.freeze()
    context, connections, times = multiprocessing.get_context("fork"), {}, {counter: [] for counter in counters}
    for counter in counters:
        connections[counter], theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, counter, model, loss_of, turns), daemon=True).start()
    for turn in range(len(turns)):
        for counter in random.Random(turn).sample(counters, len(counters)):
            connections[counter].send(turn)
            times[counter].append(connections[counter].recv())
    for connection in connections.values():
        connection.send(None)
    return times, {counter: connection.recv() for counter, connection in connections.items()}["e2am-track"]


def steady_state(name, model, loss_of, turns):
    times, _ = race(list(COUNTERS), model, loss_of, turns)
    plain = times.pop("none")
    step_s, cells = statistics.median(plain), []
    for counted in times.values():
        added_s = statistics.median(ours - theirs for ours, theirs in zip(counted, plain, strict=True))
        cells.append(f"{added_s * 1e6:+,.0f} µs ({added_s / step_s:+.1%})")
    print(f"| {name} | {step_s * 1e3:.2f} ms | {' | '.join(cells)} |", flush=True)


def many_lengths(model, steps):
    """A whole run, with its first counts and recounts, against counting every operator at every length."""
    rng = random.Random(0)
    batches = [torch.randint(500, (2, rng.randrange(8, 400))) for _ in range(steps)]
    counts = {}
    for ids in {ids.shape: ids for ids in batches}.values():
        with unfused() as full:
            predict_next(model, ids).backward()
        counts[ids.shape] = full.get_total_flops()
    times, counted = race(list(COUNTERS)[:3], model, predict_next, [[ids] for ids in batches])
    plain_s, noise_s, ours_s = map(sum, times.values())
    error = counted / sum(counts[ids.shape] for ids in batches) - 1
    print("\n| Steps | Distinct lengths | Mean step | Error | Added by e2am-track | Noise |\n" + "|---" * 6 + "|")
    print(f"| {steps} | {len(counts)} | {plain_s / steps * 1e3:.1f} ms | {error:+.4%} |", end=" ")
    print(f"{ours_s / plain_s - 1:+.1%} | {noise_s / plain_s - 1:+.1%} |")


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    print(f"| Model | Step | {' | '.join(list(COUNTERS)[1:])} |\n" + "|---" * (len(COUNTERS) + 1) + "|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["E2AM_OUTPUT_DIR"] = folder
        mlp = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        steady_state("MLP", mlp, classify, [[(torch.randn(32, 64), torch.randint(10, (32,)))] * 120] * 20)
        steady_state("Llama, 2 layers × 32", llama(32, 2, 500), predict_next, [[torch.randint(500, (2, 16))] * 8] * 30)
        steady_state("Llama, 4 layers × 128", llama(128, 4, 500), predict_next, [[torch.randint(500, (4, 64))]] * 60)
        steady_state("Llama, 4 layers × 256", llama(256, 4, 500), predict_next, [[torch.randint(500, (4, 96))]] * 30)
        many_lengths(llama(64, 2, 500), steps=600)


if __name__ == "__main__":
    main()

"""A local Ray Tune sweep: each trial's process has its own energy, and the block around the sweep has the total."""

from pathlib import Path

import ray
from ray import tune
from sklearn.datasets import load_digits
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVC

import e2am_track as e2am


def trial(config):
    with e2am.monitor(run_name=f"gamma-{config['gamma']}", reports=False, silent=True) as run:
        accuracy = cross_val_score(SVC(gamma=config["gamma"]), *load_digits(return_X_y=True)).mean()
        run.log({"val_accuracy": accuracy})
    tune.report({"val_accuracy": accuracy, "energy_j": run.result.energy_j})


ray.init(address="local", num_cpus=2, include_dashboard=False)
with e2am.monitor("ray-sweep", "sweep"):
    space = {"gamma": tune.grid_search([0.0001, 0.001, 0.01])}
    tune.Tuner(
        trial, param_space=space, run_config=tune.RunConfig(storage_path=Path("ray").absolute(), verbose=0)
    ).fit()
ray.shutdown()

for run in e2am.load("results"):
    print(f"{run.run_name:14} {run.energy_j:6.2f} J")

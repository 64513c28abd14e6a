"""An Optuna sweep with nested MLflow runs: each trial has its own energy, and the parent has the total."""

import mlflow
import optuna
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import e2am_track as e2am

e2am.autolog(silent=True)

images, labels = load_digits(return_X_y=True)
x_train, x_val, y_train, y_val = train_test_split(images / 16, labels, random_state=0)


def objective(trial):
    with mlflow.start_run(run_name=f"trial-{trial.number}", nested=True):
        width = trial.suggest_int("width", 4, 128, log=True)
        mlflow.log_params(trial.params)
        model = MLPClassifier([width], learning_rate_init=0.01, random_state=0)
        for epoch in range(8):
            accuracy = model.partial_fit(x_train, y_train, classes=range(10)).score(x_val, y_val)
            mlflow.log_metric("val_accuracy", accuracy, step=epoch)
            trial.report(accuracy, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
        return accuracy


optuna.logging.set_verbosity(optuna.logging.WARNING)
pruner = optuna.pruners.MedianPruner(n_startup_trials=2)
study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
mlflow.set_experiment("optuna-sweep")
with mlflow.start_run(run_name="sweep"):
    study.optimize(objective, n_trials=6)

for run in e2am.load("mlflow:optuna-sweep"):
    print(f"{run.run_name:8} {run.status:10} {run.energy_j:6.2f} J")

import os
import sys

import pytest

from tests.backends.driving import patient_and_fresh_couriers  # noqa: F401
from tests.backends.services import WandbService, Webhook


@pytest.fixture
def wandb():
    """The wandb module, with no process and no settings left from another test."""
    import wandb

    hooks, environment = (sys.exit, sys.excepthook), set(os.environ)
    wandb.teardown()
    yield wandb
    wandb.finish()
    wandb.teardown()
    sys.exit, sys.excepthook = hooks
    for name in set(os.environ) - environment:
        if name.startswith("WANDB_"):
            del os.environ[name]


@pytest.fixture
def wandb_service(monkeypatch):
    """Name it before `wandb`, so that it outlives the client."""
    service = WandbService()
    for name, value in service.environment.items():
        monkeypatch.setenv(name, value)
    yield service
    service.close()


@pytest.fixture
def webhook():
    service = Webhook()
    yield service
    service.close()

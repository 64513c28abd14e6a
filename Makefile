PYTHON ?= python3
# One exact release, so that pip takes a CPU build where one is at hand rather than the newest CUDA build.
TORCH ?= torch==2.13.0
PEERS = codecarbon==3.3.3 zeus==0.16.0 e2am==0.2.0 floppy-tracker==0.2.2 mlflow transformers

.PHONY: demo test lint installs bench

demo: .venv-demo/installed
	mkdir -p demo
	cd demo && MLFLOW_DISABLE_TELEMETRY=true ../.venv-demo/bin/python ../examples/mlflow_digits.py

test: .venv/installed
	.venv/bin/pytest -q -n 2 --dist loadfile

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

installs: .venv/installed
	.venv/bin/pytest -q -n 2 -m installs

bench: .venv/installed .venv-peers/installed
	.venv/bin/python -m compileall -q e2am_track  # as pip does for the peers
	.venv/bin/python -m tests.benchmarks $(ONLY)

.venv/installed: PACKAGES = -e ".[dev]"
.venv-demo/installed: PACKAGES = -e ".[mlflow]" scikit-learn
# Apart from ours, because the unrelated e2am has an `e2am` command too.
.venv-peers/installed: PACKAGES = $(PEERS)

%/installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet $(TORCH) $(PACKAGES)
	touch $@

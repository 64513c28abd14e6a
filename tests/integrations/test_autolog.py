import time

import nbclient
import nbformat
import pytest
import torch

import e2am_track as e2am
from tests.workloads import local_runs, train


def test_seeded_training_gives_bit_identical_weights():
    def weights():
        torch.manual_seed(0)
        return [*train(steps=20).state_dict().values(), torch.get_rng_state()]

    without = weights()
    e2am.autolog(reports=False)
    assert all(map(torch.equal, without, weights()))


def test_without_a_tracker_a_run_spans_the_first_step_to_the_last():
    e2am.autolog(reports=False)
    time.sleep(0.5)
    assert e2am.active_run() is None
    ends = []
    train(steps=5, each_step=lambda: (time.sleep(0.05), ends.append(time.monotonic())))
    ends.append(time.monotonic())
    e2am.active_run().log({"val_acc": 0.5})
    time.sleep(1)
    e2am.autolog(disable=True)
    with e2am.monitor(reports=False) as block:
        train(steps=5)

    loop = local_runs()[0]
    assert 0.1 < loop["duration_s"] <= ends[-1] - ends[0]
    assert (loop["steps"], loop["samples"], loop["flops"], loop["quality"]) == (5, 80, block.result.flops, 0.5)


def test_nothing_is_left_when_nothing_trains(script, tmp_path):
    script("import e2am_track as e2am; e2am.autolog()")
    assert not (tmp_path / "results").exists()


def test_in_a_notebook_whose_cells_are_run_again():
    setup = "import e2am_track as e2am\nfrom tests.workloads import train\ne2am.autolog(reports=False)"
    loop, block = "train(steps=3);", "with e2am.monitor(run_name='cell', reports=False):\n    train(steps=2)"
    cells = [setup, loop, "1 / 0", setup, loop, block, block, "assert e2am.active_run() is None"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook, timeout=200, allow_error_names=["ZeroDivisionError"]).execute()
    assert [(run["steps"], run["status"]) for run in local_runs()] == [(steps, "completed") for steps in (3, 3, 2, 2)]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_process_that_trains_finishes_its_own_run(script, method):
    script(f"""
        import multiprocessing, e2am_track as e2am
        from tests.workloads import train
        e2am.autolog(reports=False)
        if __name__ == "__main__":
            with e2am.monitor(run_name="parent", reports=False):
                worker = multiprocessing.get_context("{method}").Process(target=train, args=(4,))
                worker.start()
                worker.join()
    """)
    worker, parent = local_runs()
    assert (worker["steps"], worker["status"], worker["parent_id"]) == (4, "completed", parent["run_id"])

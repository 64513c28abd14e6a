import json
import traceback
from pathlib import Path
from typing import Annotated

import typer


def train(
    model_file: Annotated[Path, typer.Argument(help="A Python file that defines get_model() and get_loaders().")],
    config: Annotated[Path | None, typer.Option(help="A YAML file of settings, such as a run's config.yaml.")] = None,
    epochs: Annotated[int | None, typer.Option(help="Passes over the training data.")] = None,
    device: Annotated[str | None, typer.Option(help="Such as cpu, cuda or cuda:1; by default the best.")] = None,
    run_name: Annotated[str | None, typer.Option(help="The run's name; by default the model's class.")] = None,
    project: Annotated[str | None, typer.Option(help="The project that it belongs to.")] = None,
    seed: Annotated[int | None, typer.Option(help="For the initial weights, shuffling and dropout.")] = None,
    budget_wh: Annotated[float | None, typer.Option(help="Stop at this much energy.")] = None,
    sink: Annotated[list[str] | None, typer.Option(help="Publish there too, such as mlflow. Repeatable.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The results folder.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print totals and metrics as a last line of JSON.")] = False,
) -> None:
    """Train the model that a file defines, and measure it. The weights are saved as model.pt in the run's folder."""
    from e2am_track.config import Settings, load_settings

    settings = {"config": config, "run_name": run_name, "project": project, "budget_wh": budget_wh, "output_dir": out}
    load_settings(Settings, settings)  # a typo in the config must not have to wait for torch and the data

    import torch

    from e2am_track.records.schema import finite
    from e2am_track.trainer.model_file import build_trainer

    try:
        trainer = build_trainer(model_file, epochs=epochs, device=device, seed=seed, sinks=sink or None, **settings)
        result = trainer.fit()
    except (ValueError, TypeError, OSError, ImportError) as error:
        raised_in = traceback.extract_tb(error.__traceback__)[-1]
        if Path(raised_in.filename).is_relative_to(Path(__file__).parents[1]) and (raised_in.line or "").startswith(
            "raise"
        ):
            raise ValueError(str(error)) from None
        traceback.print_exc()  # from the user's own code, where one line would not say enough
        raise typer.Exit(1) from None
    if trainer.is_first_rank:
        torch.save(trainer.model.state_dict(), result.run_dir / "model.pt")
        if as_json:
            metrics = {name: finite(value) for name, value in result.metrics.items()}
            print(json.dumps({"run_dir": str(result.run_dir), **vars(result.summary), "final_metrics": metrics}))

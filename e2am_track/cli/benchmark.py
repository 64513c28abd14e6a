import json
import re
from pathlib import Path
from typing import Annotated

import typer

from e2am_track.cli.options import AsJson


def benchmark(
    model_file: Annotated[Path, typer.Argument(help="A Python file that defines get_model().")],
    input_size: Annotated[str, typer.Option(help="The input's shape, batch first, such as 8,3,224,224.")],
    device: Annotated[str | None, typer.Option(help="Such as cpu, cuda or cuda:1; by default the best.")] = None,
    iterations: Annotated[int, typer.Option(min=1, help="The least number of measured batches.")] = 32,
    warmup: Annotated[int, typer.Option(min=0, help="Batches to run first and leave out.")] = 10,
    seconds: Annotated[float, typer.Option(min=0.01, help="The least measured time; sensors need seconds.")] = 5.0,
    as_json: AsJson = False,
) -> None:
    """Measure a model's FLOPs, latency, memory and energy in inference."""
    sizes = re.split(r"\s*[,xX×]\s*|\s+", input_size.strip("()[], "))
    if not all(size.isdecimal() and 0 < int(size) < 2**31 for size in sizes):
        raise ValueError(f"--input-size takes positive whole numbers such as 8,3,224,224, not {input_size!r}.")
    from e2am_track.trainer.model_file import ModelFile
    from e2am_track.trials import benchmark as trial

    found = trial.benchmark(ModelFile(model_file).model(), list(map(int, sizes)), device, iterations, warmup, seconds)
    print(json.dumps(found, indent=2) if as_json else trial.format_benchmark(found))

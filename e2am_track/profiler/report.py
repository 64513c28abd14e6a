"""What `profile` found, as figures, a table and a CSV file."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass, fields
from os import PathLike
from pathlib import Path

from e2am_track.records.document import FLOP_PARTS
from e2am_track.text import UNKNOWN, number, percent, printable, sheet_cell, si

_HEAVIEST = 10
_PART_NAMES = ("Model forward", "Model backward", "Loss forward", "Loss backward", "Optimizer update")


@dataclass(frozen=True)
class ModuleCost:
    """The work of a module's own code, without that of the modules that it calls."""

    name: str
    kind: str
    parameters: int
    forward_flops: int
    backward_flops: int


@dataclass(frozen=True, repr=False)
class ComputeReport:
    """The cost of one batch. Names are those of a run's summary. None is unknown."""

    system: str
    model: str
    modules: list[ModuleCost]  # the heaviest first
    flops_label: str
    flops_reason: str | None = None
    device: str | None = None
    precision: str | None = None
    loss: str | None = None
    optimizer: str | None = None
    inputs: str = ""
    parameters: int = 0
    trainable_parameters: int = 0
    samples: int | None = None
    tokens: int | None = None
    macs: int = 0  # multiply-accumulates of the forward pass
    flops: int = 0
    forward_flops: int = 0
    backward_flops: int = 0
    loss_forward_flops: int | None = None
    loss_backward_flops: int | None = None
    optimizer_flops: int | None = None
    bops: int = 0
    forward_bops: int = 0
    backward_bops: int = 0
    loss_forward_bops: int | None = None
    loss_backward_bops: int | None = None
    optimizer_bops: int | None = None

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, (self._about(), self._breakdown(), self._heaviest())))

    def _about(self) -> str:
        batch = [f"{n:,} {unit}{'s' * (n > 1)}" for n, unit in ((self.samples, "sample"), (self.tokens, "token")) if n]
        rows = [
            ("System", self.system),
            ("Model", ", ".join(filter(None, (self.model, self.precision, self.device and f"on {self.device}")))),
            ("Loss", self.loss),
            ("Optimizer", self.optimizer),
            ("Input", "; ".join(filter(None, (self.inputs, ", ".join(batch))))),
            ("Parameters", f"{self.parameters:,} ({self.trainable_parameters:,} trainable)"),
            ("Forward MACs", si(self.macs, "")),
            ("FLOPs are", ": ".join(filter(None, (self.flops_label, self.flops_reason)))),
        ]
        return _table([(name, value) for name, value in rows if value], text_columns=2)

    def _breakdown(self) -> str:
        rows = [("One batch", "FLOPs", "BOPs", "Share")]
        for title, prefix in (*zip(_PART_NAMES, (f"{part}_" for part in FLOP_PARTS), strict=True), ("Total", "")):
            flops, bops = getattr(self, f"{prefix}flops"), getattr(self, f"{prefix}bops")
            rows.append((title, si(flops, ""), si(bops, ""), _share(flops, self.flops)))
        return _table(rows, text_columns=1)

    def _heaviest(self) -> str:
        rows = [("Heaviest modules", "Type", "Parameters", "Forward", "Backward", "Share")]
        for each in self.modules[:_HEAVIEST]:
            if flops := each.forward_flops + each.backward_flops:
                figures = (number(each.parameters), si(each.forward_flops, ""), si(each.backward_flops, ""))
                name = each.name if len(each.name) <= 56 else f"…{each.name[-55:]}"
                rows.append((name, each.kind, *figures, _share(flops, self.forward_flops + self.backward_flops)))
        return _table(rows, text_columns=2) if rows[1:] else ""

    def to_csv(self, path: str | PathLike[str]) -> Path:
        """One figure a row, under `module,metric,value`. The whole model's come first, with no module name."""
        rows = [("", each.name, getattr(self, each.name)) for each in fields(self) if each.name != "modules"]
        rows += [(each.name, *item) for each in self.modules for item in vars(each).items() if item[0] != "name"]
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("module", "metric", "value"), *(map(sheet_cell, row) for row in rows)])
        return path


def _share(part: int | None, whole: int) -> str:
    return UNKNOWN if part is None or not whole else percent(round(part / whole, 4))


def _table(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligned = [
        [(str.ljust if index < text_columns else str.rjust)(cell, widths[index]) for index, cell in enumerate(row)]
        for row in cells
    ]
    return "\n".join("  ".join(row).rstrip() for row in aligned)

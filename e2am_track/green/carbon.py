"""Carbon intensity of the electricity at a place. Nothing is guessed and no service is asked."""

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from e2am_track.safety import did_you_mean, require

J_PER_KWH = 3.6e6
_G_PER_KWH_IN = {"g/kWh": 1.0, "lbs/MWh": 0.45359237}


@dataclass(frozen=True)
class Grid:
    g_per_kwh: float
    location: str
    source: str


# The country table's mean, weighted by generation.
WORLD = Grid(458.0, "world average", "Ember and Our World in Data, 2025")


def find_grid(country: str | None = None, region: str | None = None, g_per_kwh: float | None = None) -> Grid:
    """The most specific of an explicit intensity, a region, a country and the world. Raises on an unknown place."""
    grid, alpha3 = _country(country) if country else (WORLD, None)
    if region:
        grid = _region(region, alpha3)
    if g_per_kwh is None:
        return grid
    return Grid(g_per_kwh, "custom intensity" if grid is WORLD else grid.location, "set by the user")


def _fold(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").replace("-", " ").split())


def _country(country: str) -> tuple[Grid, str]:
    known: list[str] = []
    with Path(__file__).with_name("countries.csv").open(encoding="utf-8") as table:
        for row in csv.DictReader(table):
            names = row["names"].split("|")
            if _fold(country) in map(_fold, (row["alpha2"], row["alpha3"], *names)):
                source = f"Ember and Our World in Data, {row['year']}"
                return Grid(float(row["g_per_kwh"]), names[0], source), row["alpha3"]
            known += names
    raise ValueError(f"Unknown country {country!r}: use an ISO code or English name.{did_you_mean(country, known)}")


def _region(region: str, alpha3: str | None) -> Grid:
    regions = list(_regions())
    matches = [(grid, home) for grid, home, names in regions if _fold(region) in map(_fold, names)]
    if not matches:
        hint = did_you_mean(region, (names[0] for _, _, names in regions))
        raise ValueError(
            f"Unknown region {region!r}: use a US state, a Canadian province or a Google Cloud region, "
            f"or set country or carbon_intensity_g_per_kwh.{hint}"
        )
    grid, home = matches[0]
    if alpha3 not in (None, home):
        raise ValueError(f"region {region!r} is in {home}, but country is {alpha3}.")
    return grid


def _regions() -> Iterator[tuple[Grid, str, list[str]]]:
    """Each region with its country and spellings, from CodeCarbon's data files, without importing it."""
    require("codecarbon", "carbon")
    data = Path(find_spec("codecarbon").origin).with_name("data")  # type: ignore[union-attr, arg-type]
    for stem, alpha2, alpha3, publisher in (("usa", "US", "USA", "EPA eGRID"), ("canada", "CA", "CAN", "ECCC")):
        for path in sorted(data.glob(f"private_infra/*/{stem}_emissions.json"))[-1:]:  # the newest year
            table = json.loads(path.read_bytes())
            to_g_per_kwh = _G_PER_KWH_IN[table["_unit"]["emissions"]]
            source = f"{publisher} {path.parent.name}, via CodeCarbon"
            for name, row in table.items():
                if not name.startswith("_"):
                    code = row["regionCode"]
                    grid = Grid(row["emissions"] * to_g_per_kwh, name.title(), source)
                    yield grid, alpha3, [name, code, f"{alpha2}-{code}"]
    with (data / "cloud" / "impact.csv").open(encoding="utf-8-sig") as table:
        for row in csv.DictReader(table):
            name = row["region"].replace("cenrtal", "central")  # a typo in the data
            grid = Grid(float(row["impact"]), name, f"{row['providerName']}, via CodeCarbon")
            yield grid, row["countryIsoCode"], [name, f"{row['provider']}-{name}", f"{row['provider']}/{name}"]

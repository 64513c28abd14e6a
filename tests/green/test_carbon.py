import pytest

from e2am_track.green.carbon import WORLD, find_grid


@pytest.mark.parametrize("spelling", ["FR", "fra", "France", " FRANCE "])
def test_a_country_in_any_spelling(spelling):
    grid = find_grid(spelling)
    assert (grid.location, round(grid.g_per_kwh)) == ("France", 41) and "2025" in grid.source


def test_namibia_and_norway_are_countries_not_missing_values():
    assert (find_grid("NA").location, find_grid("no").location) == ("Namibia", "Norway")


def test_no_place_gives_the_world_and_an_intensity_beats_a_place():
    assert find_grid() == WORLD
    assert (find_grid("PL", g_per_kwh=0).g_per_kwh, find_grid("PL", g_per_kwh=0).location) == (0, "Poland")


@pytest.mark.parametrize(
    ("region", "low", "high"),
    [
        ("california", 150, 220),
        ("US-CA", 150, 220),
        ("Quebec", 1, 10),
        ("europe-west9", 5, 80),
        ("me-central1", 200, 900),
    ],
)
def test_regions_are_in_grams_per_kwh(region, low, high):
    assert low < find_grid(region=region).g_per_kwh < high


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ({"country": "Frnace"}, "France"),
        ({"region": "californa"}, "california"),
        ({"country": "FR", "region": "TX"}, "USA"),
    ],
)
def test_an_unknown_place_names_the_nearest(place, message):
    with pytest.raises(ValueError, match=message):
        find_grid(**place)

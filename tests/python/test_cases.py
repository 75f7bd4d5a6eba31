"""Runs the cases of on_ranks/."""

import pytest
from scripts import ON_RANKS, launch

pytestmark = pytest.mark.cpu_build


@pytest.mark.parametrize(
    ("ranks", "files"), [(3, ["models", "idioms", "shares", "sharding"]), (1, ["scan"])]
)
def test_on_ranks(ranks, files):
    result = launch(ranks, ON_RANKS / "main.py", *(ON_RANKS / f"{name}.py" for name in files))
    assert " passed" in result.out and "skipped" not in result.out

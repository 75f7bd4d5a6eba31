"""In a CUDA build the programs run on GPUs, so the tests marked `cpu_build` are left out."""

import os

import pytest
from jobs import BUILD, ON_GPUS


@pytest.fixture(autouse=True, scope="session")
def cache_of_its_own(tmp_path_factory):
    os.environ["LOCKSTEP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def bad_disk(tmp_path):
    """Gives the environment for tests/support/bad_disk.cpp. The file `trouble` sets it off."""
    preload = {"LD_PRELOAD": BUILD / "tests/libbad_disk.so", "TROUBLE": tmp_path / "trouble"}
    return lambda call, path, **more: preload | {"BAD_CALL": call, "BAD_PATH": path} | more


def pytest_collection_modifyitems(config, items):
    left_out = [item for item in items if ON_GPUS and item.get_closest_marker("cpu_build")]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]

"""In a CUDA build the programs run on GPUs, so the tests marked `cpu_build` are left out."""

from jobs import ON_GPUS


def pytest_collection_modifyitems(config, items):
    left_out = [item for item in items if ON_GPUS and item.get_closest_marker("cpu_build")]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]

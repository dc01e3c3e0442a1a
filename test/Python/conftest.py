"""What the tests of the Python package share."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def package_environment(tmp_path_factory):
    """Gives the tests a cache of their own, and lets their child processes find the package."""
    import moe_mlir

    folders = [Path(moe_mlir.__file__).parents[1], Path(__file__).parent]
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PYTHONPATH", os.pathsep.join([*map(str, folders), *inherited]))
        yield

import os
from pathlib import Path

import pytest

# Set before JAX starts, and inherited by the commands that tests launch.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # Tests compile far more than they compute.


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["IAF_JAX_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def reference_data():
    """Real scans and the authors' networks' outputs, which their licences keep out of this repository."""
    if not os.environ.get("IAF_JAX_REFERENCE_DATA"):
        pytest.skip("IAF_JAX_REFERENCE_DATA is not set")
    return Path(os.environ["IAF_JAX_REFERENCE_DATA"])


@pytest.fixture(scope="session")
def rooms(tmp_path_factory):
    from iaf_jax.data.datasets.rooms import write_rooms

    root = tmp_path_factory.mktemp("rooms")
    write_rooms(root, train=4, validation=3, density=25)
    return root


@pytest.fixture(scope="session")
def trained_run(rooms, tmp_path_factory):
    """A finished run of a miniature network. Tests must not change it."""
    from iaf_jax.main import main
    from tests.helpers import train_arguments

    workdir = tmp_path_factory.mktemp("run")
    assert main(train_arguments(rooms, workdir)) == 0
    return workdir


@pytest.fixture(scope="module", params=["kernels", "xla"])
def lowering(request):
    """Compiled programs as a CPU gets them, and as exports and accelerators do."""
    import jax

    with pytest.MonkeyPatch.context() as patch:
        if request.param == "xla":
            patch.setenv("IAF_JAX_KERNELS", "0")
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its exit status, standard output and standard error."""
    from iaf_jax.main import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run

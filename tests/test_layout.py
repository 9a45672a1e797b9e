"""The shape of the package."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter

from tests.helpers import REPOSITORY

# Each may import only those before it.
LAYERS = """
    errors runtime host io settings data ops models inputs metrics storage inference training importing completion
    report sweeps cli main
"""
FILES = {
    ".".join(path.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (REPOSITORY / "iaf_jax").rglob("*.py")
}


def imported_by(module):
    """Wherever in the file, so that no import can hide in a function."""
    names = set()
    for node in ast.walk(ast.parse(FILES[module].read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            names |= {full if (full := f"{node.module}.{alias.name}") in FILES else node.module for alias in node.names}
    return names & FILES.keys() - {module}


def test_imports_run_one_way():
    rank = {name: place for place, name in enumerate(LAYERS.split())}
    graph = {module: imported_by(module) for module in FILES if module != "iaf_jax"}
    pairs = [(module, other) for module, others in graph.items() for other in others]
    assert len(pairs) > 300
    assert [pair for pair in pairs if rank[pair[0].split(".")[1]] < rank[pair[1].split(".")[1]]] == []
    # A package's index imports its modules, which import each other through no index of their own.
    inner = {
        module: {other for other in others if not module.startswith(f"{other}.")} for module, others in graph.items()
    }
    TopologicalSorter(inner).prepare()


def test_the_host_needs_no_jax_and_settings_take_no_device():
    program = """
import sys, iaf_jax.host.kdtree, iaf_jax.data.dataset, iaf_jax.inputs.sampler
assert "jax" not in sys.modules
import jax
from iaf_jax.settings.configs import load_settings
load_settings("custom")
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend has started.
"""
    subprocess.run([sys.executable, "-c", program], cwd=REPOSITORY, check=True)

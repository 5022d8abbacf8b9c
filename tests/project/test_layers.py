"""Imports point down the table in docs/architecture.md, and form no cycle."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python" / "gramfit"
BACKEND_PACKAGES = [("kernels", name) for name in ("cpp", "numba", "numpy")]


def get_module_name(path):
    return tuple(
        part for part in path.relative_to(PACKAGE).with_suffix("").parts if part != "__init__"
    )


MODULES = {get_module_name(path): path for path in PACKAGE.rglob("*.py")}


def read_layer_depths():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    table = page[page.index("| In `python/gramfit/`") :].split("\n\n")[0]
    rows = [row.split("|")[1] for row in table.splitlines()[2:]]
    return {name: depth for depth, row in enumerate(rows) for name in re.findall("`(.+?)`", row)}


def find_imports(source):
    """Yield each gramfit module that `source` imports: lazily, in a function or for typing too."""
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        assert not getattr(node, "level", 0), "Relative imports are not used."
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            package, *parts = (prefix + alias.name).split(".")
            if package == "gramfit":
                is_module = tuple(parts) in MODULES or not prefix
                yield tuple(parts if is_module else parts[:-1])


def build_import_graph(sources):
    return {module: set(find_imports(source)) for module, source in sources.items()}


GRAPH = build_import_graph({name: path.read_text("utf-8") for name, path in MODULES.items()})
EDGES = [(source, target) for source, targets in GRAPH.items() for target in targets if source]


def test_imports_point_down():
    depth = read_layer_depths()
    crossing = {(source, target) for source, target in EDGES if source[0] != target[0]}
    assert len(crossing) > 20
    assert [(a, b) for a, b in crossing if depth[a[0]] >= depth[b[0]]] == []


def test_modules_form_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) >= len(MODULES)


@pytest.mark.parametrize(
    "statement",
    [
        "lazy from gramfit.pipeline import fit_problem",
        "if TYPE_CHECKING:\n    from gramfit import pipeline",
        "def load():\n    import gramfit.pipeline",
    ],
)
def test_deferred_imports_count_toward_a_cycle(statement):
    graph = GRAPH | build_import_graph({("core", "options"): statement})
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph).prepare()


def test_only_the_selector_imports_a_backend_and_only_cpp_the_extension():
    for source, target in EDGES:
        if target[0] == "_cpp":
            assert source[:2] == ("kernels", "cpp")
        if target[:2] in BACKEND_PACKAGES:
            assert source[:2] == target[:2]

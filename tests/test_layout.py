"""The package has the layout that docs/developing.md describes, and its imports go one way."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "engine" / "tilestream"
KERNELS = ROOT / "kernels" / "tilestream_kernels"
ORDER = [
    *("core", "storage", "slides", "stain", "cohorts", "tiling", "stream", "runs", "training", "encoders"),
    *("embedding", "pretraining", "analyses", "reporting", "studies", "demo", "diagnostics", "cli"),
]


def import_graph(root):
    """Each module with the modules that it imports, also inside functions and for type annotations."""
    files = {
        ".".join(file.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"): file
        for file in root.rglob("*.py")
    }
    graph = {}
    for module, file in files.items():
        package, graph[module] = ".".join(file.parent.relative_to(root.parent).parts), set()
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                names = (f"{source}.{alias.name}" for alias in node.names)
                graph[module] |= {name if name in files else source for name in names}
    return graph


def package_of(module):
    return module.split(".")[1] if module.startswith("tilestream.") else None


def test_the_top_level_holds_only_the_listed_packages():
    found = {path.stem for path in PACKAGE.glob("*.py")} | {path.parent.name for path in PACKAGE.glob("*/*.py")}
    assert found == {*ORDER, "__init__", "__main__"}


def test_a_package_imports_only_from_those_before_it():
    rank = {name: number for number, name in enumerate(ORDER)}
    backwards = [
        (module, imported)
        for module, imports in import_graph(PACKAGE).items()
        for imported in imports
        if package_of(module) in rank and rank.get(package_of(imported), -1) > rank[package_of(module)]
    ]
    assert backwards == []


def test_there_is_no_import_cycle():
    for root in (PACKAGE, KERNELS):
        graph = import_graph(root)
        assert set(TopologicalSorter(graph).static_order()) >= graph.keys()


def test_what_the_analyses_share_imports_no_analysis():
    for module, imports in import_graph(PACKAGE).items():
        if module.startswith("tilestream.analyses.common"):
            others = {name for name in imports if package_of(name) == "analyses" and ".common" not in name}
            assert not others, module


def test_the_kernels_know_nothing_of_the_engine():
    imported = set().union(*import_graph(KERNELS).values())
    assert "tilestream" not in {name.partition(".")[0] for name in imported}


def test_the_tests_mirror_the_packages():
    folders = {path.relative_to(ROOT).parts[1] for path in (ROOT / "tests").glob("*/**/test_*.py")}
    assert folders == {*ORDER, "kernels"}

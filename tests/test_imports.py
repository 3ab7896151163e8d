"""Imports go one way, only the devices touch NVIDIA's libraries, and nothing leans on onnxruntime."""

import ast
import functools
from collections import Counter

import pytest

from tests.support.processes import ROOT

FAMILIES = (
    "common elementwise tensor reduce index norm matmul image conv attention quantized experts rnn signal random ml"
)
# What each package holds, lowest first. A part imports only those before it, also under TYPE_CHECKING.
ORDER = {
    "": "cpu_ep partitioner gpu_ep",
    "cpu_ep": "errors domains dtypes bit_packing shapes values traits type_rules registry ops",
    "cpu_ep.ops": f"{FAMILIES} text sequence",
    "partitioner": "graph inference expand control loading rewrite layout placement fusion removals passes "
    "saving partition",
    "partitioner.expand": f"builder sizes replace {FAMILIES} training legacy",
    "gpu_ep": "log progress version origin device lowering ops executor options values api session diagnostics "
    "quantization backend capi dropin cli",
    "gpu_ep.ops": f"{FAMILIES} custom provider",
    "gpu_ep.executor": "program memory plan run",
}
# What nothing imports, but for the parts that are named with it.
RESERVED = {
    "cupy cupyx cupy_backends cuda cudnn nvidia nvmath": ["gpu_ep.device"],
    "onnxruntime": ["gpu_ep.cli.peer"],  # `bench` times it
    "softgpu tests bench": [],
}


def sources(pattern):
    return sorted(path for package in ORDER[""].split() for path in (ROOT / package).rglob(pattern))


@functools.cache
def imports():
    """Pairs of a module and what it imports, by their full names."""
    pairs = []
    for path in sources("*.py"):
        module = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                base = module[: -node.level] if getattr(node, "level", 0) else ()
                stem = [*base, *filter(None, [getattr(node, "module", None)])]
                pairs += [(".".join(module), ".".join([*stem, alias.name])) for alias in node.names]
    return pairs


def part_of(package, name):
    """The part of the package that holds this name, or None if it lies outside."""
    prefix = f"{package}." if package else ""
    return name.removeprefix(prefix).partition(".")[0] if name.startswith(prefix) else None


def is_in(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize("package", ORDER)
def test_parts_import_one_way(package):
    order = ORDER[package].split()
    entries = {"__init__", "__main__"}  # these gather the parts, so they may import any
    parts = {part_of(package, module) for module, _ in imports()} - {None}
    assert parts and parts - entries <= set(order), "give the new part its place in ORDER"
    upward = []
    for module, name in imports():
        importer, imported = part_of(package, module), part_of(package, name)
        if importer in order and imported in order and order.index(imported) > order.index(importer):
            upward.append((module, name))
    assert not upward


def test_the_executor_imports_no_family():
    """A claim brings its lowering."""
    assert not [pair for pair in imports() if is_in(pair[0], ["gpu_ep.executor"]) and is_in(pair[1], ["gpu_ep.ops"])]


@pytest.mark.parametrize("libraries", RESERVED)
def test_reserved_libraries(libraries):
    importers = {module for module, name in imports() if is_in(name, libraries.split())}
    assert not [module for module in importers if not is_in(module, RESERVED[libraries])]


def test_each_package_says_in_a_line_what_it_holds():
    for path in sources("__init__.py"):
        summary = (ast.get_docstring(ast.parse(path.read_text())) or "").partition("\n\n")[0]
        assert summary and "\n" not in summary, path


def test_cuda_files_have_unique_names():
    """Modules and includes find them by name alone."""
    counts = Counter(path.name for path in sources("*.cu*") if path.suffix in (".cu", ".cuh"))
    assert counts and not [name for name, count in counts.items() if count > 1]

import ast
import os
import re
import shutil
import sys
import zipfile
from functools import cache
from graphlib import TopologicalSorter
from inspect import ismodule
from pathlib import Path

import pytest
from helpers import ONE_THREAD, ROOT, python

import icl_lightning

PACKAGE = ROOT / "icl_lightning"
FAMILIES = [path.name for path in (PACKAGE / "families").iterdir() if (path / "__init__.py").exists()]
# A room may import only itself and those on a lower floor.
FLOORS = [["config"], ["core"], ["nn", "report"], ["run", "interpret", "tables"], ["families"], ["cli"]]
CORE = [room for rooms in FLOORS[:-2] for room in rooms]
GROUND = ["errors", "files"]


def imports(folder):
    """The dotted names that a file, or those under a folder, import from this package, without its name."""
    return {
        name.removeprefix("icl_lightning.")
        for path in ([folder] if folder.is_file() else folder.rglob("*.py"))
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name in (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names)
        if name.startswith("icl_lightning.")
    }


def public_names():
    modules = {name: value for name in icl_lightning.__all__ if ismodule(value := getattr(icl_lightning, name))}
    return {*icl_lightning.__all__, *(f"{name}.{each}" for name, module in modules.items() for each in module.__all__)}


def test_imports_point_one_way():
    floor = {room: height for height, rooms in enumerate(FLOORS) for room in rooms}
    folders = {room: (ROOT if room == "cli" else PACKAGE) / room for room in floor}
    edges = {(room, name.split(".")[0]) for room, folder in folders.items() for name in imports(folder)}
    assert ("run", "core") in edges
    # Any other name is an export of the package, which only families and the command line import.
    assert [(a, b) for a, b in edges if b not in (a, *GROUND) and floor[a] <= floor.get(b, floor["run"])] == []


def test_one_run_knows_of_no_sweep():
    needed = {name for path in (PACKAGE / "run").glob("*.py") for name in imports(path)}
    assert "run.folder.RunFolder" in needed and [name for name in needed if name.startswith("run.sweeps")] == []


def test_no_modules_import_each_other_in_a_circle():
    files = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    needs = {
        module: {each for name in imports(path) for each in (name, name.rpartition(".")[0]) if each in files}
        for module, path in files.items()
    }
    order = list(TopologicalSorter(needs).static_order())  # It raises on a circle.
    assert order.index("nn.attention") < order.index("nn.mixers")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_could_be_someone_elses_package(family):
    used = {name for name in imports(PACKAGE / "families" / family) if not name.startswith(f"families.{family}.")}
    assert used and used - public_names() == set()
    foreign = (
        private_members(*CORE) - private_members(f"families/{family}") - {"_replace"}
    )  # Public, in any named tuple.
    private = [
        f"{path.name}: {ast.unparse(node)}"
        for path in (PACKAGE / "families" / family).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in foreign
    ]
    assert "_embed" in foreign and private == []


@cache
def private_members(*folders):
    """The private methods and attributes that the files under these folders define."""
    source = "".join(path.read_text() for folder in folders for path in (PACKAGE / folder).rglob("*.py"))
    return {
        node.name if isinstance(node, ast.FunctionDef) else node.attr
        for node in ast.walk(ast.parse(source))
        if (isinstance(node, ast.FunctionDef) and re.match("_[a-z]", node.name))
        or (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and re.match("_[a-z]", node.attr))
    }


def test_the_core_names_no_family():
    owned = re.findall(r"from \.families\..* import ([A-Z]\w+)", (PACKAGE / "__init__.pyi").read_text())
    names = re.compile(rf"\b({'|'.join(owned)})\b|\b({'|'.join(FAMILIES)})/|families\.({'|'.join(FAMILIES)})")
    files = [path for room in CORE for path in (PACKAGE / room).rglob("*.py")]
    files.remove(PACKAGE / "config/migrate.py")  # It must name whatever a release stored.
    code = {path.name: re.sub(r'(?s)""".*?"""', "", path.read_text()) for path in files}  # A docstring may cite one.
    assert "FunctionTask" in owned
    assert [(name, found[0]) for name, text in code.items() if (found := names.search(text))] == []


def test_every_public_name_exists_and_is_documented():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert [
        name
        for name in icl_lightning.__all__
        if not getattr(icl_lightning, name) or not re.search(rf"`{name}\b", manual)
    ] == []


@pytest.mark.slow
def test_the_wheel_holds_every_file_and_runs_outside_the_checkout():
    folders = {"icl_lightning": "icl_lightning", "cli": "icl_lightning/cli", "recipes": "icl_lightning/recipes"}
    for folder in folders:
        shutil.copytree(ROOT / folder, f"source/{folder}", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    expected = {
        f"{installed}/{path.relative_to(f'source/{folder}').as_posix()}"
        for folder, installed in folders.items()
        for path in Path("source", folder).rglob("*.*")
    }
    python("-c", "import setuptools.build_meta as backend; backend.build_wheel('..')", cwd="source")
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall("installed")

    # -S leaves out the editable install, which could supply what the wheel lacks.
    libraries = [path for path in sys.path if path.endswith("-packages")]
    alone = {**ONE_THREAD, "PYTHONPATH": os.pathsep.join(["installed", *libraries])}
    python("-S", "-m", "icl_lightning.cli", "fit", "--recipe=regression/linear", "--trainer.max_steps=2", env=alone)
    assert Path("runs/regression-linear/results.csv").exists()

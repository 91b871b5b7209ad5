"""pyproject.toml against what the code imports."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

from helpers import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OPTIONAL = {"wandb"}  # The package imports it only for a user's WandbLogger.


def imported(*folders):
    """The distributions that the files under these folders import."""
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    modules = set()
    for node in (node for path in files for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import):
            modules |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(node.module.partition(".")[0])
    neighbours = {path.stem for folder in folders if folder != "icl_lightning" for path in (ROOT / folder).glob("*.py")}
    owners = packages_distributions()
    foreign = modules - sys.stdlib_module_names - neighbours - {"icl_lightning"}
    return {canonicalize_name(owners.get(module, [module])[0]) for module in foreign}


def declared(requirements):
    return {canonicalize_name(Requirement(each).name) for each in requirements}


def test_the_package_declares_exactly_what_it_imports():
    language = declared(PROJECT["optional-dependencies"]["language"])
    assert imported("icl_lightning", "cli") - OPTIONAL == declared(PROJECT["dependencies"]) | language
    others = [path for path in (ROOT / "icl_lightning").glob("*/**/") if "language" not in path.parts[-2:]]
    assert not language & imported("cli", *(path for path in others if path.name != "families"))


def test_the_dev_extra_declares_what_the_rest_imports():
    everything = declared([*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["dev"]])
    assert (imported("tests", "benchmarks", "scripts", "examples") | OPTIONAL) - everything == set()


def test_every_dependency_has_a_floor_for_the_oldest_checks_to_install():
    assert [each for each in PROJECT["dependencies"] if ">=" not in each] == []

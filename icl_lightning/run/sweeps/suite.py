"""A sweep over variants and seeds for each of several recipes, and `reproduce`, which is that with verdicts."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

from icl_lightning.config.allow import Allow
from icl_lightning.config.merge import as_list
from icl_lightning.config.read import Config, Overrides, shipped_recipes
from icl_lightning.config.yaml_text import read_mapping
from icl_lightning.errors import UsageError, check_range, suggest
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.recipe import Recipe, load_recipe, portable
from icl_lightning.run.results import Verdict, judge
from icl_lightning.run.sweeps.grids import MAX_MEMBERS
from icl_lightning.run.sweeps.sweep import Progress, Sweep, run_sweeps

Recipes = Sequence[str | Path] | str | Path | None


def read_suite(suite: str | Path) -> tuple[list[str | Path], dict[str, Config]]:
    """The recipes and the named variants of a shipped suite, or of a file, which may name recipes beside itself."""
    shipped = {path.stem: path for path in shipped_recipes("*/suites/*.yaml").values()}
    if not (path := shipped.get(str(suite), Path(suite).expanduser())).is_file():
        raise UsageError(f"There is no suite or file '{suite}'. {suggest(str(suite), shipped)}")
    match read_mapping(path):
        case {"recipes": [_, *_] as names, "variants": dict(variants), **others} if not others:
            return [name if name in shipped_recipes() else path.parent / name for name in map(str, names)], variants
    raise UsageError(f"{path} must hold two keys: `recipes`, a list, and `variants`, names with their settings.")


def load_recipes(names: Recipes, settings: list, allow: Allow) -> dict[str, Recipe]:
    """Recipes that will each have a folder under one root."""
    loaded: dict[str, Recipe] = {}
    for name in as_list(names):
        recipe = load_recipe(name, settings, allow)
        if any(other.source.name == recipe.source.name for other in loaded.values()):
            raise UsageError(f"Two recipes would share the folder '{recipe.source.name}'. Rename one.")
        loaded[str(name)] = recipe
    return loaded


def sweep_seeds(
    name: str,
    recipe: Recipe,
    settings: list,
    root: RunFolder,
    seeds: int,
    variants: Sequence[tuple[Config, dict[str, str]]] = (({}, {}),),
) -> Sweep:
    """A recipe's sweep inside `root`: each variant, which is settings and labels, on seeds counted up from its own."""
    folder = RunFolder(root.inside(root.path / recipe.source.name))
    whole = Sweep(name, recipe, settings, folder, ["variant" if variants[0][1] else "seed"])
    for (own, labels), seed in product(variants, range(recipe.seed, recipe.seed + seeds)):
        whole.add(own | {"seed": seed}, labels | {"seed": str(seed)}, prefix=f"{recipe.source.name}, ")
    return whole


def reproduce(
    recipes: Recipes = (),
    overrides: Overrides | None = None,
    *,
    seeds: int = 1,
    out: Path | str | None = None,
    jobs: int | None = None,
    allow: Allow = (),
    progress: Progress = print,
) -> dict[str, dict[int, list[Verdict]]]:
    """Sweep recipes over seeds, and return each one's verdicts by seed. A run that fails meets no bound.

    Args:
        recipes: Names or files. By default, every shipped recipe but the `*-paper` ones.
        overrides: Settings for every recipe.
        seeds: How many seeds to run, counted up from the recipe's own. They run side by side.
        out: Holds a sweep for each recipe, and lets them continue. By default, under runs/.
        jobs: Seeds at once. By default, one for each core or GPU.
        allow: Modules that the recipes may import.
        progress: Gets a line as each run ends.
    """
    check_range("--seeds", seeds, 1, MAX_MEMBERS)
    recipes = recipes or [name for name in shipped_recipes() if not name.endswith("-paper")]
    settings = portable(overrides)  # Once, since they may come from an iterator.
    loaded, verdicts = load_recipes(recipes, settings, allow), {}
    for name, recipe in loaded.items():
        if not recipe.expectations:
            raise UsageError(f"{name} has no `expect`, so there is nothing to reproduce. Use icl fit.")
    root = RunFolder(out) if out else RunFolder.create_numbered(Path("runs"), "reproduce")
    for name, recipe in loaded.items():  # One at a time, so that a lone seed has the machine to itself, as in `fit`.
        whole = sweep_seeds(name, recipe, settings, root, seeds)
        if seeds == 1:  # And the terminal.
            whole.members[0].job = whole.members[0].job._replace(log=None)
        run_sweeps([whole], None, jobs, progress)
        verdicts[name] = {int(run.labels["seed"]): judge(recipe.expectations, run.rows) for run in whole.outcomes()}
    return verdicts

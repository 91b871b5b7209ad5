"""Where a run came from: its command, its commit and the user's code, and whether that code still acts as it did."""

import math
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from icl_lightning.config.allow import users_files
from icl_lightning.config.merge import walk
from icl_lightning.core.model import Model
from icl_lightning.core.passes import teacher_forced
from icl_lightning.core.task import Task
from icl_lightning.errors import UsageError, is_users_file
from icl_lightning.files import write_atomically
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.recipe import Recipe

_PROBED_EXAMPLES = 8


def origin() -> dict[str, str | None]:
    """This program's command line, and the git commit of the current folder if it has one."""
    commit = None
    with suppress(OSError, subprocess.SubprocessError):
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True, stderr=subprocess.DEVNULL).strip()
    return {"command": shlex.join([Path(sys.argv[0]).name, *sys.argv[1:]]), "commit": commit}


def users_modules(recipe: Recipe) -> set[str]:
    """The modules of the classes that a recipe names, other than ours and torch's."""
    paths = [node["class_path"] for _, node in walk(recipe.data) if isinstance(node, dict) and "class_path" in node]
    return {path.partition(".")[0] for path in paths if "." in path} - {"icl_lightning", "torch", "lightning"}


def keep_modules(folder: RunFolder, recipe: Recipe) -> None:
    """Copy those of the user's modules into the run that are single files."""
    loaded = recipe.imports.files
    importable = sys.modules.keys() - {"__main__"}
    imported = users_files(users_modules(recipe) & importable, loaded)
    single = [file for name, file in imported.items() if "/" not in name and is_users_file(file)]
    for file in [*loaded.values(), *single]:
        copy = folder.path / file.name
        if not copy.exists():
            write_atomically(copy, [file.read_bytes()])
        elif copy.read_bytes() != file.read_bytes():
            raise UsageError(f"{folder.path} already holds another {file.name}. Restore it, or choose another folder.")


def behaviour(recipe: Recipe, task: Task, model: Model) -> float | None:
    """A number that follows the user's code, if the run has any: the loss on a few examples, on the CPU."""
    if users_modules(recipe):
        with suppress(Exception):  # Such as a layer that runs only on a GPU.
            batch = task.for_model(model).batch("validation", 0).select(slice(_PROBED_EXAMPLES))
            return float(model.loss(teacher_forced(model, batch), batch).detach())
    return None


def check_behaviour(folder: RunFolder, recipe: Recipe, task: Task, model: Model) -> None:
    """Refuse a run whose task or model has been edited since. An edit that leaves its loss alone is accepted."""
    then = folder.read_record().get("behaviour")
    now = None if then is None else behaviour(recipe, task, model)
    if isinstance(then, float) and now is not None and not math.isclose(now, then, rel_tol=0.02, abs_tol=1e-4):
        raise UsageError(
            f"The code in {', '.join(sorted(users_modules(recipe)))} has changed since {folder.path} was trained: a "
            f"loss that was {then:.3g} is now {now:.3g}. Restore it. The run has a copy of each single file, and "
            "run.json names the commit."
        )

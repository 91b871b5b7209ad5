"""Train the shipped weights again, each on its recipe's own seed, and put them in the package.

    scripts/run python scripts/retrain.py                       # All that ship.
    scripts/run python scripts/retrain.py regression/linear     # Only these, which may be new.

The whole runs stay under runs/retrain, so a second call continues the first.
"""

import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch.utils.tensorboard import SummaryWriter

import icl_lightning as icl
from icl_lightning.config.yaml_text import format_yaml
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.pretrained import ROOT, pretrained_names

_FOR_PREDICTING = ("state_dict", "global_step", "pytorch-lightning_version", "icl_model", "icl")


def pack(run: icl.Run, recipe: str, target: Path) -> None:
    """Copy a run without its optimiser's state, its images and the name of the machine."""
    whole, packed = RunFolder(run.path), RunFolder(target)
    packed.checkpoints.mkdir(parents=True)
    checkpoint = torch.load(whole.last_checkpoint, weights_only=True)
    torch.save({key: checkpoint[key] for key in _FOR_PREDICTING}, packed.last_checkpoint)
    packed.recipe.write_text(format_yaml(icl.resolve_recipe(recipe)))
    shutil.copy(whole.results, packed.results)
    shutil.copy(whole.record, packed.record)
    with SummaryWriter(packed.tensorboard) as writer:
        for name, step, value in run.curves():
            writer.add_scalar(name, value, step, walltime=1)
    (log,) = packed.tensorboard.iterdir()
    log.rename(log.with_name("events.out.tfevents"))
    packed.record_log_sizes()


def main(recipes: Annotated[list[str] | None, typer.Argument()] = None, runs: Path = Path("runs/retrain")) -> None:
    """Weights that miss a bound of their recipe are not shipped."""
    for recipe in recipes or pretrained_names():
        if recipe not in [each.name for each in icl.list_recipes()]:
            raise SystemExit(f"'{recipe}' is not a shipped recipe. See: icl recipes")
        run = icl.fit(recipe, resume=runs / recipe)
        if missed := [each for each in run.verdicts if not each.holds]:
            raise SystemExit(f"{recipe} misses its bound, so its weights stay as they were: {missed[0]}")
        with tempfile.TemporaryDirectory() as scratch:
            pack(run, recipe, Path(scratch))
            shutil.rmtree(ROOT / recipe, ignore_errors=True)
            shutil.copytree(scratch, ROOT / recipe)
        (ROOT / recipe).chmod(0o755)  # A temporary folder is private.
        print(f"Packed {recipe}")


if __name__ == "__main__":
    typer.run(main)

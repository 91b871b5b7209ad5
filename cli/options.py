"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Run = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Step = Annotated[int | None, typer.Option(help="Use the checkpoint kept at this step, not the latest.")]
NewFolder = Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder. By default, inside the run.")]
Allow = Annotated[
    list[str] | None,
    typer.Option(metavar="MODULE", help="Let the recipe import this module: installed, or a file beside the recipe."),
]

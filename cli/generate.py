"""`icl generate`."""

from typing import Annotated

import typer

import icl_lightning as icl

from .options import Allow, Run, Step, import_libraries
from .printing import say


def generate(
    run: Run,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="Such as 1011 or 11+01.")],
    samples: Annotated[int, typer.Option(help="Write so many times.")] = 1,
    temperature: Annotated[
        float | None, typer.Option(help="With 0, take the likeliest tokens. By default 0, or 1 for several samples.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Seeds the samples, and any noise in the model.")] = 0,
    max_tokens: Annotated[int | None, typer.Option(help="The most to write. By default, what the task needs.")] = None,
    step: Step = None,
    allow: Allow = None,
) -> None:
    """Print what a model writes for a query of yours, and its final answer."""
    import_libraries()
    from icl_lightning.core.sampling import answer_query

    task, model, *_ = icl.load_run(run, step=step, allow=allow or []).setup()
    temperature = float(samples > 1) if temperature is None else temperature
    for written, answer in answer_query(model, task, query, samples, temperature, seed, max_tokens):
        say(f"Written: {written}")
        say("No answer: it did not stop. See --max-tokens." if answer is None else f"Answer: {answer}")

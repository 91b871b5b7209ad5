"""`icl generate`."""

import icl_lightning as icl

from .options import Allow, Run, Step, import_libraries
from .printing import say


def generate(
    run: Run,
    query: str,
    samples: int = 1,
    temperature: float | None = None,
    seed: int = 0,
    max_tokens: int | None = None,
    step: Step = None,
    allow: Allow = None,
) -> None:
    """Print what a model writes for a query of yours, and its final answer.

    Args:
        query: Such as 1011 or 11+01.
        samples: Write so many times.
        temperature: With 0, take the likeliest tokens. By default 0, or 1 for several samples.
        seed: Seeds the samples, and any noise in the model.
        max_tokens: The most to write. By default, what the task needs.
    """
    import_libraries()
    from icl_lightning.core.sampling import answer_query

    task, model, *_ = icl.load_run(run, step=step, allow=allow).setup()
    temperature = float(samples > 1) if temperature is None else temperature
    for written, answer in answer_query(model, task, query, samples, temperature, seed, max_tokens):
        say(f"Written: {written}")
        say("No answer: it did not stop. See --max-tokens." if answer is None else f"Answer: {answer}")

"""Reference algorithms, scored beside the models on the same prompts."""

from icl_lightning.solvers import rasp

__all__ = ["rasp"]

"""The one progress bar outside training."""

from functools import partial

from tqdm import tqdm

progress = partial(tqdm, delay=3, mininterval=1, leave=False)
"""Wraps a loop's items, and shows a bar if the loop turns out to take over a few seconds."""

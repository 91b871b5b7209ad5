"""The values in a user's arrays: how their targets are meant, and which values would be misread."""

from typing import Literal

import numpy as np
from numpy import ndarray

from icl_lightning.core.arrays import Examples, is_float, refuse_rows
from icl_lightning.errors import UsageError

MAX_CLASSES = 2**18
_FEW_CLASSES = 1024
_FLOAT32 = np.finfo(np.float32)

Reading = Literal["given", "numbers", "next_token"]


def read_as(examples: Examples, reading: Reading | None) -> Examples:
    """The examples with their targets as `DatasetTask` describes under `targets_as`."""
    inputs, targets, scored = examples
    if reading == "numbers" and not is_float(targets):
        return Examples(inputs, targets[..., None].astype(float), scored)
    if reading == "next_token":
        if is_float(targets) or not scored[:, 1:].any(axis=1).all():
            raise UsageError("targets_as=next_token needs whole targets, and one after the first position of each row.")
        return Examples(inputs[:, :-1], targets[:, 1:], scored[:, 1:])
    return examples


def count_classes(name: str, values: ndarray, used: ndarray, setting: str, size: int | None) -> int:
    """How many tokens or classes there are: `size`, or else the largest that is `used` and one."""
    least, largest = (int(extreme(values, where=used, initial=0)) for extreme in (np.min, np.max))
    limit = size or MAX_CLASSES
    if least < 0 or largest >= limit:
        advice = ". If they are quantities, set targets_as=numbers" if name == "targets" else ""
        wrong = used & ((values < 0) | (values >= limit))
        refuse_rows(name, values, wrong, f"is outside the {setting}, 0 to {limit - 1}{advice}")
    return size or largest + 1


def count_features(name: str, values: ndarray, used: ndarray, strict: bool) -> int:
    """The size of the vectors (example, position, feature). If `strict`, 32 bits must keep their values apart."""
    used = used[..., None]
    least = values.min(axis=(0, 1), where=used, initial=np.inf)
    largest = values.max(axis=(0, 1), where=used, initial=-np.inf)
    size = np.maximum(-least, largest)
    if not (size <= _FLOAT32.max).all():
        refuse_rows(name, values, used & ~(abs(values) <= _FLOAT32.max), "is not a finite number of 32 bits")

    spread = largest - least
    merged = (spread > 0) & (spread < 1000 * _FLOAT32.eps * size)
    if strict and values.itemsize > 4 and merged.any():
        feature = merged.argmax()
        raise UsageError(
            f"{name} runs from {least[feature]} to {largest[feature]}, and 32 bits would merge such values. "
            "Subtract their mean, or set targets_as=given to round them."
        )
    return len(size)


def refuse_doubtful_classes(examples: Examples, tokens: int, classes: int) -> None:
    """Refuse whole targets that are probably not meant as they stand. For vector inputs, `tokens` is 0."""
    inputs, targets, scored = examples
    if tokens and scored[:, :-1].any() and np.all(inputs == targets, where=scored):
        raise UsageError(
            "targets equals inputs, so a model would only copy each token. For a language model's labels, which "
            "belong to the position before, set targets_as=next_token. To copy, set targets_as=given."
        )
    if classes > max(_FEW_CLASSES, 2 * tokens):
        present = np.unique(targets[scored])
        if present[0] > 1 or len(present) < classes / 2:
            raise UsageError(
                f"targets holds whole numbers from {present[0]:,} to {present[-1]:,}, which would be {classes:,} "
                "classes. For quantities, such as prices, set targets_as=numbers. For classes, set classes."
            )

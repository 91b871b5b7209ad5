"""Sequence models: masks, positions, mixers, blocks, the transformer, and its loop.

The names below are public, as parts for an architecture of your own.
"""

from icl_lightning.core.hardware import full_precision
from icl_lightning.nn.blocks import MLP, Block, Stack, check_size
from icl_lightning.nn.context import Context, Layer
from icl_lightning.nn.read_in import ReadIn

__all__ = ["MLP", "Block", "Context", "Layer", "ReadIn", "Stack", "check_size", "full_precision"]

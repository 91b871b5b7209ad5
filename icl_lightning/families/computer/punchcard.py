"""A figure of one step: the state as a punchcard, and where the heads that read and write attend."""

from itertools import groupby

import numpy as np
import torch
from einops import rearrange
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from icl_lightning.families.computer.blocks import ANCHOR, ENTRIES
from icl_lightning.families.computer.circuit import Circuit
from icl_lightning.families.computer.layers import MEMORY, SCRATCHPAD, SINK
from icl_lightning.families.computer.sparse import Sparse

_MAX_COLUMNS = 160
_BITS = LinearSegmentedColormap.from_list("bits", ["#F0D9A8", "#F1F1F1", "#0B4F7C"])
_KINDS = {"scratchpad": "#CC79A7", "instructions": "#009E73", "memory": "#56B4E9"}
_MARKS = {"one", "port", "row", SINK, SCRATCHPAD, MEMORY, ENTRIES, ANCHOR}  # Rows that only tell columns apart.
_HEADS = {"fetch": ["fetch a", "fetch b", "fetch c"], "read": ["read a", "read b"], "write": ["write"]}


@torch.inference_mode()
def look_inside(machine: Circuit, state: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """A step's state (column, row) before the last layer clears it, and each head's attention over memory.

    For a read that is the most that any lane gives a cell. For the write it is what the cell gives the scratchpad.
    """
    sparse, attention = Sparse(machine, machine.layers[:-1]), dict[str, Tensor]()
    (state,) = sparse(torch.nn.functional.pad(state, (0, machine.width - state.shape[1]))[None])
    for name, heads in ((layer.name, layer.attention[0]) for layer in machine.layers if layer.name in _HEADS):
        weights = rearrange(sparse.attention[heads][0, :-1], "key (head query) -> head key query", head=heads.heads)
        by_head = weights.sum(dim=1) if heads.group == MEMORY else weights.amax(dim=2)
        attention |= zip(_HEADS[name], by_head.cpu(), strict=False)
    return state.cpu(), attention


def draw_step(machine: Circuit, before: Tensor, labels: list[tuple[str, bool]], title: str) -> Figure:
    """`labels` has each used memory column's name, and whether it is part of an instruction."""
    state, attention = look_inside(machine, before)
    scratchpad, memory = state[machine.columns[SCRATCHPAD]], state[machine.columns[MEMORY]]
    attended = (torch.stack([*attention.values()]).amax(dim=0) > 0.5).nonzero().flatten().tolist()
    shown = sorted({*range(min(len(labels), _MAX_COLUMNS)), *attended})
    names, is_code = zip(*(labels[column] if column < len(labels) else ("...", False) for column in shown), strict=True)
    kinds = ["scratchpad"] * len(scratchpad) + ["instructions" if holds_code else "memory" for holds_code in is_code]

    # The rows that memory uses make the card. The scratchpad's other rows are drawn beside it, one field to a line.
    fields = {name: rows for name, rows in machine.rows.items() if name not in _MARKS}
    on_card = {name: rows for name, rows in fields.items() if memory[:, rows].any()}
    beside = {name: scratchpad[0, rows] for name, rows in fields.items() if name not in on_card and ":" not in name}
    columns = torch.cat([scratchpad, memory[shown]])

    figure = Figure(figsize=(9, 5), layout="constrained")
    panels = figure.subplot_mosaic(
        [["fields", "kinds"], ["fields", "card"], ["fields", "attention"]],
        width_ratios=[1, 4],
        height_ratios=[1, 22, 7],
    )
    _draw_fields(panels["fields"], beside)
    _draw_kinds(panels["kinds"], kinds)
    _draw_card(panels["card"], {name: columns[:, rows].T for name, rows in on_card.items()})
    weights = {name: torch.nn.functional.pad(weight[shown], (len(scratchpad), 0)) for name, weight in attention.items()}
    _draw_attention(panels["attention"], weights, [""] * len(scratchpad) + [*names])
    figure.suptitle(title, fontsize=10, parse_math=False)
    keys = _KINDS | {"+1 or more": _BITS(1.0), "0": _BITS(0.5), "\N{MINUS SIGN}1 or less": _BITS(0.0)}
    handles = [Patch(facecolor=colour, edgecolor="0.6", linewidth=0.4, label=name) for name, colour in keys.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(keys), frameon=False, fontsize=8)
    return figure


def _mesh(panel: Axes, values: Tensor, **style: object) -> None:
    panel.pcolormesh(values, **{"cmap": _BITS, "vmin": -1, "vmax": 1, "edgecolors": "white", "linewidth": 0.2, **style})  # type: ignore[arg-type]
    panel.invert_yaxis()
    panel.set_xticks([])
    panel.tick_params(length=0, labelsize=8)
    panel.spines[:].set_visible(False)


def _draw_fields(panel: Axes, fields: dict[str, Tensor]) -> None:
    lines = torch.nn.utils.rnn.pad_sequence([*fields.values()], batch_first=True, padding_value=torch.nan)
    _mesh(panel, lines, linewidth=0.6)
    panel.set_yticks(np.arange(len(fields)) + 0.5, ["next pc" if name == "pc" else name for name in fields])
    panel.set_title("The scratchpad's own rows", fontsize=8)
    panel.set_xlabel("lowest bit first", fontsize=8)


def _draw_kinds(panel: Axes, kinds: list[str]) -> None:
    start = 0
    for kind, run in groupby(kinds):
        start += (length := len(list(run)))
        panel.axvspan(start - length, start, color=_KINDS[kind], linewidth=0)
    panel.set_xlim(0, start)
    panel.set_axis_off()


def _draw_card(panel: Axes, fields: dict[str, Tensor]) -> None:
    _mesh(panel, torch.cat([*fields.values()]))
    heights = np.array([len(field) for field in fields.values()])
    panel.set_yticks(heights.cumsum() - heights / 2, list(fields), fontsize=8 if heights.sum() < 70 else 6)
    for edge in heights.cumsum()[:-1]:
        panel.axhline(edge, color="black", linewidth=0.6)


def _draw_attention(panel: Axes, attention: dict[str, Tensor], names: list[str]) -> None:
    _mesh(panel, torch.stack([*attention.values()]), cmap="Oranges", vmin=0)
    panel.set_yticks(np.arange(len(attention)) + 0.5, list(attention))
    named: list[int] = []
    for place, name in enumerate(names):
        if name and (not named or place - named[-1] >= len(names) / 60):  # Closer labels would overlap.
            named.append(place)
    panel.set_xticks(np.array(named) + 0.5, [names[place][:12] for place in named], rotation=90, fontsize=6)
    panel.set_xlabel("columns, and the attention weight on each (0 to 1)", fontsize=8)

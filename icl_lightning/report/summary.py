"""The table over seeds of a sweep or a comparison: `summary.csv`, and the same in Markdown and LaTeX."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from icl_lightning.files import write_atomically
from icl_lightning.report.card import draw_card
from icl_lightning.report.panels import UsersAxes
from icl_lightning.report.results_file import TextTable, csv_line
from icl_lightning.report.summary_rows import MEASURE, OK

FILES = ("summary.csv", "summary.md", "summary.tex")
_OUR_MIXERS = "^(linear|delta|recurrent)$"  # No paper reports on these.
_SHOWN = {"mean": ".3g", "low": ".3g", "high": ".3g", "seeds": ".0f", "examples": ",.0f", "parameters": ",.0f"}
_SHOWN |= {"flops": ".1e", "inference_flops": ".1e", "seconds": ".0f", "lr": "", "status": ""}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}  # \\ would read [ and *.


class Summary:
    """A table over seeds.

    Attributes:
        path: The folder with `summary.csv`.
        failed: The runs that this call started, and that diverged, leaked or failed.
    """

    def __init__(self, path: Path, table: pd.DataFrame, failed: Sequence[str] = ()) -> None:
        self.path, self._frame, self.failed = path, table, failed

    def table(self) -> pd.DataFrame:
        """`summary.csv` as a pandas table."""
        return self._frame.copy()

    @property
    def rows(self) -> list[Any]:
        """Its rows as named tuples, with None for an empty cell."""
        return list(self._frame.astype(object).where(self._frame.notna(), None).itertuples(index=False, name="Row"))

    def _groups(self) -> dict[tuple[str, str, str], pd.DataFrame]:
        """The rows that can be compared, each with a `label`, by recipe, metric and a place like `pairs: 4`."""
        table, groups = self.table(), {}
        marked = table.variant.str.replace(_OUR_MIXERS, r"\1 (icl's own)", regex=True)
        table["label"] = marked.where(table.kind == "model", table.variant)
        missed = "not learned: " + table.unlearned.astype(str) + " of " + table.seeds.astype(str)
        table["status"] = table.status.mask((table.status == OK) & (table.unlearned.fillna(0) > 0), missed)
        keys = ["recipe", "axis", *MEASURE]
        for (recipe, axis, evaluation, metric, x), rows in table.groupby(keys, sort=False, dropna=False):
            where = f"{axis}: {x}" + " (as in training)" * bool((rows.x <= rows.trained_to).any())
            place = [evaluation.replace("_", " ")] * (evaluation != "standard") + [where] * pd.notna(x)
            groups[recipe, metric, ", ".join(place)] = rows
        return groups

    def tables(self) -> list[TextTable]:
        """A table of rounded numbers for each group. It has no column that would say nothing."""
        tables = []
        for (recipe, metric, place), rows in self._groups().items():
            known = rows.replace({"status": OK}, None).filter(list(_SHOWN)).dropna(axis=1, how="all")
            cells = {
                name: [format(cell, _SHOWN[name]) if pd.notna(cell) else "" for cell in known[name]] for name in known
            }
            title = ", ".join(filter(None, [recipe, metric.replace("_", " "), place]))
            tables.append(TextTable(["variant", *cells], list(zip(rows.label, *cells.values(), strict=True)), title))
        return tables

    def markdown(self) -> str:
        def text(cell: str) -> str:
            return re.sub(r"[\\`*_\[\]<>|&~$#@]", r"\\\g<0>", _one_line(cell))

        lines = []
        for header, body, title in self.tables():
            head, *rows = (f"| {' | '.join(map(text, line))} |" for line in (header, *body))
            lines += [f"**{text(title)}**", "", head, "| :-- |" + " --: |" * len(header[1:]), *rows, ""]
        return "\n".join(lines)

    def latex(self) -> str:
        """A `tabular` for each group, so that pages can break between them. It needs the package booktabs."""

        def text(cell: str) -> str:
            return re.sub(
                r"[\\~^|<>\[\]*&%$#_{}]", lambda found: _LATEX.get(found[0], "\\" + found[0]), _one_line(cell)
            )

        lines = [r"% Needs \usepackage{booktabs}"]
        for header, body, title in self.tables():
            head, *rows = (" & ".join(map(text, line)) + r" \\" for line in (header, *body))
            caption = rf"\multicolumn{{{len(header)}}}{{l}}{{{text(title)}}} \\"
            lines += [rf"\begin{{tabular}}{{l{'r' * len(header[1:])}}}", caption, r"\toprule", head, r"\midrule"]
            lines += [*rows, "\\bottomrule\n\\end{tabular}\n\\medskip\n"]
        return "\n".join(lines)

    def plot(self, *, ax: UsersAxes = None) -> Figure:
        """The report card: a panel for each group, with chance and the best solver marked. `ax` has one for each."""
        return draw_card(self._groups(), ax)

    def save(self) -> None:
        """Write the three files."""
        texts = "".join(map(csv_line, [self._frame.columns, *self.rows])), self.markdown(), self.latex()
        for name, text in zip(FILES, texts, strict=True):
            write_atomically(self.path / name, text)

    def __repr__(self) -> str:
        return f"Summary('{self.path}', {len(self._frame)} rows)"

    _repr_markdown_ = markdown


def _one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f]+", " ", text).strip()

"""The table over seeds of a sweep or a comparison: `summary.csv`, and the same in Markdown and LaTeX."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from icl_lightning.files import write_atomically
from icl_lightning.report.card import draw_card
from icl_lightning.report.results_file import TextTable, csv_line
from icl_lightning.report.summary_rows import OK, SummaryRow, grouped

FILES = ("summary.csv", "summary.md", "summary.tex")
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"},  # \\ would read [ and *.
}


@dataclass(frozen=True, repr=False)
class Summary:
    """A table over seeds.

    Attributes:
        path: The folder with `summary.csv`.
        rows: Its rows.
        failed: The runs that this call started, and that diverged, leaked or failed.
    """

    path: Path
    rows: list[SummaryRow]
    failed: Sequence[str] = ()

    def groups(self) -> list[list[SummaryRow]]:
        """The rows that can be compared with each other: those of one recipe, evaluation, metric and x."""
        return list(grouped(self.rows, lambda row: (row.recipe, row.evaluation, row.metric, row.x)).values())

    def tables(self) -> list[TextTable]:
        """A table of rounded numbers for each group."""
        tables = []
        for rows in self.groups():
            first, lines = rows[0], [_cells(row) for row in rows]
            header = [name for name in lines[0] if name not in ("lr", "status") or any(line[name] for line in lines)]
            title = ", ".join(filter(None, [first.recipe, first.metric.replace("_", " "), first.place]))
            tables.append(TextTable(header, [[line[name] for name in header] for line in lines], title))
        return tables

    def markdown(self) -> str:
        def text(cell: str) -> str:
            return re.sub(r"[\\`*_\[\]<>|&~$#@]", r"\\\g<0>", _one_line(cell))

        lines = []
        for header, body, title in self.tables():
            rule = [":--", *["--:"] * (len(header) - 1)]
            rows = [header, rule, *([text(cell) for cell in line] for line in body)]
            lines += [f"**{text(title)}**", "", *(f"| {' | '.join(row)} |" for row in rows), ""]
        return "\n".join(lines)

    def latex(self) -> str:
        """A `tabular` for each group, so that pages can break between them. It needs the package booktabs."""

        def text(cell: str) -> str:
            return "".join(_LATEX.get(character, character) for character in _one_line(cell))

        lines = [r"% Needs \usepackage{booktabs}"]
        for header, body, title in self.tables():
            head, *rows = (" & ".join(map(text, line)) + r" \\" for line in (header, *body))
            caption = rf"\multicolumn{{{len(header)}}}{{l}}{{{text(title)}}} \\"
            lines += [rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}", caption, r"\toprule", head, r"\midrule"]
            lines += [*rows, r"\bottomrule", r"\end{tabular}", r"\medskip", ""]
        return "\n".join(lines)

    def plot(self) -> Figure:
        """The report card: a panel for each group, with chance and the best solver marked."""
        return draw_card(self.groups())

    def save(self) -> None:
        """Write the three files."""
        keys = list(dict.fromkeys(key for row in self.rows for key in row.settings))
        lines: list[list[object]] = [[*SummaryRow._fields[:-1], *keys]]
        lines += [[*row[:-1], *map(row.settings.get, keys)] for row in self.rows]
        for name, text in zip(FILES, ("".join(map(csv_line, lines)), self.markdown(), self.latex()), strict=True):
            write_atomically(self.path / name, text)

    def __repr__(self) -> str:
        return f"Summary('{self.path}', {len(self.rows)} rows)"

    def _repr_markdown_(self) -> str:
        return self.markdown()


def _one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f]+", " ", text).strip()


def _cells(row: SummaryRow) -> dict[str, str]:
    def number(value: float | None, style: str = ".3g") -> str:
        return "" if value is None else format(value, style)

    return {
        "variant": row.label,
        **{name: number(getattr(row, name)) for name in ("mean", "low", "high")},
        "seeds": number(row.seeds, "d"),
        "parameters": number(row.parameters, ","),
        "flops": number(row.flops, ".1e"),
        "seconds": number(row.seconds, ".0f"),
        "lr": row.settings.get("lr", ""),
        "status": "" if row.status == OK else row.status,
    }

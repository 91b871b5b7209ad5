import csv
import math
import pickle
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import Echo
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

from icl_lightning import Means, Report, UsageError, evaluate, figures, load_run
from icl_lightning.cli.printing import print_results
from icl_lightning.core.rows import Count, Row, Rows
from icl_lightning.report.labels import readable_labels
from icl_lightning.report.results_file import format_results, read_results
from icl_lightning.report.table import headline, over_seeds
from icl_lightning.report.views import usual_figures

ROWS = [Row("standard", "model", "error", 10, 0.1 + 0.2, 0.25, 0.5), Row("é", "a,b", "n", None, 1, 1, 1)]


def row(predictor, x, value, **coordinates):
    return Row("standard", predictor, "error", x, value, value - 0.01, value + 0.01).at(**coordinates)


def draw(rows, axis="examples", **options):
    return figures.draw_table(Rows(rows).table(), axis, **options)


def legend(figure):
    return [text.get_text() for text in figure.legends[0].texts]


@pytest.mark.parametrize(
    "resave",
    [
        str,
        lambda text: text.replace(",10,", ",10.0,"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: f"\n{text},,,,,,\n",
    ],
)
def test_results_read_back_exactly(resave):
    Path("results.csv").write_bytes(resave(format_results(ROWS)).encode())
    assert read_results(Path("results.csv")) == ROWS


@pytest.mark.parametrize(("old", "new", "cause"), [(",", ";", "line 1.*commas"), ("0.25", "x", "line 2")])
def test_a_spoiled_table_names_its_line(old, new, cause):
    Path("results.csv").write_text(format_results(ROWS).replace(old, new))
    with pytest.raises(UsageError, match=cause):
        read_results(Path("results.csv"))


@pytest.mark.parametrize(("label", "cell"), [("=1+1", "'=1+1"), ("@x", "'@x"), ("-0.5", "-0.5"), ("a\rb", "a\rb")])
def test_a_label_is_never_a_formula(label, cell):
    lines = format_results([ROWS[0].at(key=label)]).split("\n")
    assert list(csv.reader(lines))[1][0] == cell


def test_a_table_has_a_typed_column_for_each_coordinate_and_the_file_gives_it_back():
    rows = [row("model", 3, 0.5, layer=1, lr="1e-3", mixer="NA", run="007"), row("model", None, 0.2, lr="1e30")]
    table = Rows(rows, {"standard": Count(40, 2)}).table()
    assert list(table) == ["layer", "lr", "mixer", "run", *Row._fields, "examples", "left_out"]
    assert table.iloc[0].tolist() == [1, 0.001, "NA", "007", *rows[0], 40, 2]
    assert table.isna().iloc[1].tolist()[:8] == [True, False, True, True, False, False, False, True]
    assert table.lr[1] == 1e30 and table.layer.dtype == table.x.dtype == "Int64"
    Path("results.csv").write_text(format_results(rows))
    again = Rows(read_results(Path("results.csv")), {"standard": Count(40, 2)}).table()
    pd.testing.assert_frame_equal(again, table)


def test_a_row_keeps_seven_fields_and_carries_the_rest_through_lists_and_copies():
    (first,) = Rows([row("model", 3, 0.5, layer=1)], {"standard": Count(40)})
    assert len(first) == 7 and first == row("model", 3, 0.5)
    for copy in (first._replace(value=1), first.at(layer=1), pickle.loads(pickle.dumps(first))):
        assert Rows([copy]).table()[["layer", "examples"]].values.tolist() == [[1, 40]]
    assert Report([first.at(x="mine")]).table().iloc[0].tolist()[:6] == ["mine", 1, *first[:4]]


def test_means_keep_coordinates_apart():
    means = Means()
    for head, value in [(0, 1.0), (1, 5.0), (0, 3.0)]:
        means.add("e", "model", "effect", torch.tensor([value]), layer=2, head=head)
    assert means.rows().table()[["layer", "head", "value"]].values.tolist() == [[2, 0, 2], [2, 1, 5]]
    with pytest.raises(UsageError, match="is a tensor"):
        means.add("e", "model", "effect", torch.ones(1), layer=torch.tensor(2))


def test_the_headline_is_the_row_over_all_places_or_else_that_of_the_largest():
    rows = [row("model", None, 0.1), row("model", 9, 0.2), row("solver", 10, 0.3), row("solver", 9, 0.4)]
    assert headline(Rows(rows).table()).value.tolist() == [0.1, 0.3]


def test_answers_of_uneven_length_also_get_a_mean_over_all_positions_which_is_drawn_and_printed(capsys):
    class Uneven(Echo):
        def sample(self, count, rng, stage):
            batch = super().sample(count, rng, stage)
            return batch._replace(scored=batch.scored.flip(1))

    def right_at_the_end(batch):
        return torch.eye(5)[batch.targets.where(torch.arange(8) >= 5, (batch.targets + 1) % 5)]

    rows = evaluate(task := Uneven(), {"model": right_at_the_end}, examples=128)
    scored = task.batch("test", 0).scored
    assert [row.x for row in rows] == [*range(7), None] and rows[-2].value == 1
    assert headline(rows.table()).value.tolist() == [scored[:, 5:].sum().item() / scored.sum().item()]
    assert draw(rows).axes[0].lines[0].get_ydata().tolist() == [0] * 5 + [1] * 2
    print_results(rows, "position")
    assert capsys.readouterr().out.split()[-3:] == ["standard", "all", f"{rows[-1].value:.3g}"]


def test_seeds_become_a_band_and_an_unchanged_solver_one_line():
    rows = [
        row(name, x, value, seed=seed, layers=layers)
        for layers, seed, error in [("1", "0", 0.2), ("1", "1", 0.6), ("2", "0", 0.1), ("2", "1", 0.3)]
        for name, value in (("model", error), ("least_squares", 0.05))
        for x in (3, 4)
    ]
    (panel,) = (figure := draw(rows)).axes
    assert legend(figure)[:3] == ["layers = 1", "layers = 2", "least squares"]
    assert [line.get_ydata()[0] for line in panel.lines] == pytest.approx([0.4, 0.2, 0.05])
    bands = [band.get_paths()[0].get_extents().intervaly.tolist() for band in panel.collections]
    assert bands == [pytest.approx(band) for band in ([0.2, 0.6], [0.1, 0.3], [0.04, 0.06])]


@pytest.mark.parametrize("wild", [math.nan, math.inf])
def test_a_seed_that_diverged_does_not_vanish_from_a_mean(wild):
    lines = over_seeds(Rows([row("model", 3, 0.2, seed=0), row("model", 3, wild, seed=1)]).table())
    assert lines.seeds.tolist() == [2] and not math.isfinite(lines.value[0])


def test_a_figure_draws_the_values_and_shows_odd_labels_as_text():
    figure = draw([row("model", x, value, run=r"_$\bad{$") for x, value in enumerate([1, 0.5, 0.01])])
    figure.draw_without_rendering()
    assert [panel.get_yscale() for panel in figure.axes] == ["linear", "log"]
    assert figure.axes[0].lines[0].get_ydata().tolist() == [1, 0.5, 0.01]
    assert legend(figure) == [r"_\$\bad{\$", "90% interval of the mean"]


def test_rows_with_a_layer_and_a_head_are_drawn_as_a_map():
    rows = [row("model", None, 10 * layer + head, layer=layer, head=head) for head in (2, 0, 1) for layer in (0, 1)]
    panel = figures.draw_rows([*rows, row("uniform", None, 99)], "").axes[0]
    assert panel.images[0].get_array().tolist() == [[0, 1, 2], [10, 11, 12]]
    assert (panel.get_xlabel(), panel.get_ylabel()) == ("head", "layer")


def test_a_figure_goes_into_the_users_own_axes_and_leaves_their_size_alone(tiny_run):
    figure, run = Figure(figsize=(3, 2)), load_run(tiny_run)
    left, right = figure.subplots(1, 2)
    place = right.get_position().bounds
    assert run.plot(ax=right) is figure
    assert right.lines[0].get_ydata().tolist() == [row.value for row in run.results[:7]] and not left.lines
    assert right.get_legend().texts[0].get_text() == "model" and figure.axes == [left, right] and not figure.legends
    assert figure.get_size_inches().tolist() == [3, 2] and right.get_position().bounds == place
    with pytest.raises(UsageError, match="2 panels, but ax has 1"):
        draw(ROWS, ax=left)


def test_figures_stay_in_their_folder():
    ((name, figure),) = usual_figures(Rows([Row("../up", "model", "size", None, 2, 1, 3)]).table(), "x", None)
    path = figures.save_figure(figure, Path("figures"), name)
    assert path.parent == Path("figures")
    assert path.read_bytes().startswith(b"\x89PNG")


@settings(max_examples=15)
@given(
    st.lists(
        st.builds(
            lambda evaluation, predictor, x, value, size: Row(evaluation, predictor, "error", x, value).at(**size),
            st.sampled_from(["standard", "$"]),
            st.sampled_from(["model", "_solver"]),
            st.none() | st.integers(0, 2),
            st.sampled_from([0, 1e-9, 0.5, -3, 1e9, math.inf, math.nan]),
            st.sampled_from([{}, {"size": 1}, {"size": 2.5}, {"size": "{", "other": 1}]),
        ),
        min_size=1,
        max_size=6,
    )
)
def test_any_rows_can_be_drawn(rows):
    names = [name for name, figure in usual_figures(Rows(rows).table(), "k", 1) if figure.axes]
    assert {f"{row.evaluation}-error" for row in rows} <= set(names)


@pytest.mark.parametrize(
    ("settings", "labels"),
    [
        ([{"model.optimizer.adam_lr": each, "seed": each} for each in "12"], ["adam lr = 1", "adam lr = 2"]),
        (
            [{"data.size": each, "model.mask.size": each} for each in "12"],
            [f"data size = {n}, mask size = {n}" for n in "12"],
        ),
        ([{"run": "{a}"}, {"run": "b"}], ["{a}", "b"]),
        (
            [{"model": f'{{"class_path": "A", "init_args": {{"width": 8, "mixer": "{each}"}}}}'} for each in "ab"],
            ["mixer = a", "mixer = b"],
        ),
    ],
)
def test_labels_keep_what_tells_runs_apart(settings, labels):
    assert readable_labels(pd.DataFrame(settings)) == labels


@settings(max_examples=8)
@given(st.lists(st.just(0) | st.floats(-15, 9).map(lambda power: 10**power), min_size=3, max_size=3))
def test_no_baseline_leaves_its_panel(values):
    table = [row(name, x, y) for name, ys in [("model", [1, 0.5, 0.01]), ("s", values)] for x, y in enumerate(ys)]
    for panel in draw(table).axes:
        bottom, top = panel.get_ylim()
        assert bottom <= min(*values, 0.01) and max(*values, 1) <= top


def test_one_place_on_the_axis_is_drawn_as_a_number_from_zero_and_its_band_is_named():
    table = [row("model", 6, value, seed=seed) for seed, value in [("0", 5.9), ("1", 6.1)]]
    figure = draw(table, "length")
    (panel,) = figure.axes
    assert panel.get_xlabel() == "error (length: 6)" and panel.get_xlim()[0] <= 0
    assert [text.get_text() for text in figure.legends[0].texts] == ["range of 2 seeds"]


def test_an_exact_solvers_rounding_error_takes_no_room_on_the_axis():
    table = [row(name, None, value) for name, value in [("exact", 1e-16), ("model", 0.02), ("poor", 0.4)]]
    (panel,) = draw(table, "length").axes
    to_panel = panel.transData - panel.transAxes
    exact, model, poor = to_panel.transform([(1e-16, 0), (0.02, 0), (0.4, 0)])[:, 0]
    assert 0 < exact < model < poor < 1 and poor - model > 0.3

import csv
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from icl_lightning import UsageError
from icl_lightning.core.rows import Row
from icl_lightning.report.figures import curves, draw, save_figures
from icl_lightning.report.labels import readable_labels
from icl_lightning.report.results_file import format_results, read_results

TABLE = [({}, Row("standard", "model", "error", 10, 0.1 + 0.2, 0.25, 0.5)), ({}, Row("é", "a,b", "n", None, 1, 1, 1))]


def row(predictor, x, value):
    return Row("standard", predictor, "error", x, value, value - 0.01, value + 0.01)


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
    Path("results.csv").write_bytes(resave(format_results(TABLE)).encode())
    assert read_results(Path("results.csv")) == TABLE


@pytest.mark.parametrize(("old", "new", "cause"), [(",", ";", "line 1.*commas"), ("0.25", "x", "line 2")])
def test_a_spoiled_table_names_its_line(old, new, cause):
    Path("results.csv").write_text(format_results(TABLE).replace(old, new))
    with pytest.raises(UsageError, match=cause):
        read_results(Path("results.csv"))


@pytest.mark.parametrize(("label", "cell"), [("=1+1", "'=1+1"), ("@x", "'@x"), ("-0.5", "-0.5"), ("a\rb", "a\rb")])
def test_a_label_is_never_a_formula(label, cell):
    lines = format_results([({"key": label}, TABLE[0][1])]).split("\n")
    assert list(csv.reader(lines))[1][0] == cell


def test_seeds_become_a_band_and_an_unchanged_solver_one_line():
    table = [
        ({"seed": seed, "layers": layers}, each)
        for layers, seed, value in [("1", "0", 0.2), ("1", "1", 0.6), ("2", "0", 0.1), ("2", "1", 0.3)]
        for each in (row("model", 3, value), row("least_squares", 3, 0.05))
    ]
    assert {line.label: line.points[0].tolist() for line in curves(table)} == {
        "layers = 1": pytest.approx([3, 0.4, 0.2, 0.6]),
        "layers = 2": pytest.approx([3, 0.2, 0.1, 0.3]),
        "least squares": pytest.approx([3, 0.05, 0.04, 0.06]),
    }


def test_a_figure_draws_the_values_and_shows_odd_labels_as_text():
    table = [({"run": r"_$\bad{$"}, row("model", x, value)) for x, value in enumerate([1, 0.5, 0.01])]
    figure = draw(curves(table), "examples", "error", "")
    figure.draw_without_rendering()
    assert [panel.get_yscale() for panel in figure.axes] == ["linear", "log"]
    assert figure.axes[0].lines[0].get_ydata().tolist() == [1, 0.5, 0.01]
    assert [text.get_text() for text in figure.legends[0].texts] == [r"_\$\bad{\$", "90% interval of the mean"]


def test_figures_stay_in_their_folder():
    (path,) = save_figures([({}, Row("../up", "model", "size", None, 2, 1, 3))], "x", Path("figures"))
    assert path.parent == Path("figures")
    assert path.read_bytes().startswith(b"\x89PNG")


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
    assert readable_labels(settings) == labels


@settings(max_examples=8)
@given(st.lists(st.just(0) | st.floats(-15, 9).map(lambda power: 10**power), min_size=3, max_size=3))
def test_no_baseline_leaves_its_panel(values):
    table = [({}, row(name, x, y)) for name, ys in [("model", [1, 0.5, 0.01]), ("s", values)] for x, y in enumerate(ys)]
    for panel in draw(curves(table), "examples", "error", "").axes:
        bottom, top = panel.get_ylim()
        assert bottom <= min(*values, 0.01) and max(*values, 1) <= top


def test_one_place_on_the_axis_is_drawn_as_a_number_from_zero_and_its_band_is_named():
    table = [({"seed": seed}, row("model", 6, value)) for seed, value in [("0", 5.9), ("1", 6.1)]]
    figure = draw(curves(table), "length", "error", "")
    (panel,) = figure.axes
    assert panel.get_xlabel() == "error (length: 6)" and panel.get_xlim()[0] <= 0
    assert [text.get_text() for text in figure.legends[0].texts] == ["range of 2 seeds"]


def test_an_exact_solvers_rounding_error_takes_no_room_on_the_axis():
    table = [({}, row(name, None, value)) for name, value in [("exact", 1e-16), ("model", 0.02), ("poor", 0.4)]]
    (panel,) = draw(curves(table), "length", "error", "").axes
    to_panel = panel.transData - panel.transAxes
    exact, model, poor = to_panel.transform([(1e-16, 0), (0.02, 0), (0.4, 0)])[:, 0]
    assert 0 < exact < model < poor < 1 and poor - model > 0.3

import csv
import io
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose

import icl_lightning
from icl_lightning.tables import cells, matrix_text

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# z = x + 2 y, so ? is 7.5.
CLEAN = "name,x,z,y\na,1,5,2\nb,2.5,?,2.5\nc,3,5,1\nd,0.5,8.5,4\n"
BARE = "1,5,2\n2.5,?,2.5\n3,5,1\n0.5,8.5,4\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def complete(icl):
    def run(content, *flags, status=0):
        Path("in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        result = icl("complete", "in.csv", *flags, status=status)
        return result.err if status == 2 else result.out

    return run


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        BARE,
        GERMAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace("\n", ",,\n"),
        "\ufeff" + BARE.replace("\n", "\r\n"),
        "Prices,,,\n,,,\n" + CLEAN.replace("\nc", "\n\nc") + "\nSource: a shop\n",
        CLEAN.replace("a,1,", '"Smith, J.; Jr",1.000e0,').replace("name", "=név"),
        ",0,1,2\n0,1,5,2\n1,2.5,?,2.5\n2,3,5,1\n3,0.5,8.5,4\n",
        ",2019,2020,2021" + CLEAN.removeprefix("name,x,z,y"),
        "x,z,y\n1,1,5,2\n2,2.5,?,2.5\n3,3,5,1\n7,0.5,8.5,4\n",
        "ID,x,z,y\n1,1,5,2\n2,2.5,?,2.5\n3,3,5,1\n7,0.5,8.5,4\n",
        "day,shop,x,z,y\n01.02.2024,a,1,5,2\n02.02.2024,NA,2.5,?,2.5\n03.02.2024,7,3,5,1\n04.02.2024,b,0.5,8.5,4\n",
        CLEAN + "Total,7,18.5,9.5\n",
        "x,name,z,y,note\n1,a,5,2,\n2.5,b,?,2.5,checked\n3,c,5,1,\n0.5,d,8.5,4,late\n",
        "?,2.5,2.5\n5,1,2\n5,3,1\n8.5,0.5,4\n",
    ],
)
@pytest.mark.parametrize("hole", ["", "?", "#N/A"])
def test_only_the_holes_change(complete, text, hole):
    assert complete(text.replace("?", hole)) == text.replace("?", "7,5" if text == GERMAN else "7.5")


def test_options_settle_what_a_file_leaves_open(complete):
    years = CLEAN.replace("x,z,y", "2019,2020,2021")
    assert "--header or --no-header" in complete(years.replace("?", ""), status=2)
    assert complete(years.replace("?", ""), "--header") == years.replace("?", "7.5")
    assert complete("2000,2010\n1000,\n", "--no-header", "--no-intercept") == "2000,2010\n1000,1005\n"
    assert complete("k,x,y\n7,1,2\n3,2,4\n9,3,\n", "--labels=1").endswith("9,3,6\n")
    assert "row 1, column 2: '1,250' could have decimals or thousands" in complete("1;1,250\n2;\n", status=2)
    assert complete("1;1,250\n2;\n", "--decimal-comma", "--no-intercept") == "1;1,250\n2;2,5\n"
    assert complete("1  2\n 3 nan \n", "--no-intercept") == "1 2\n3 6 \n"


@pytest.mark.parametrize("separator", ["\t", ";", "|", " "])
def test_a_point_before_three_digits_is_ambiguous_unless_commas_separate(complete, separator):
    text = "x,y\n1.100,11\n2.500,25\n700,\n4.300,43\n".replace(",", separator).replace(" \n", " ?\n")
    assert "'1.100' could have decimals or thousands" in complete(text, status=2)
    assert f"700{separator}7\n" in complete(text, "--decimal-comma")
    assert f"700{separator}7000\n" in complete(text, "--decimal-point")
    assert f"700{separator}7000\n" in complete(text.replace("2.500", "2.5"))


def test_commas_group_thousands_if_the_decimal_point_is_given(complete):
    assert "700\t7\n" in complete("x\ty\n1,100\t11\n2,500.0\t25\n700\t\n4,300\t43\n", "--decimal-point")


def test_the_summary_names_what_was_left_out(icl):
    Path("in.csv").write_text("name,x,note,y\na,1,new,2\nb,2,old,\nSum,3,,2\n")
    assert "Used: columns 2 'x', 4 'y'. Not used: columns 1 'name', 3 'note'; row 4 (a total)." in (
        icl("complete", "in.csv", status=1).err
    )


def test_labels_in_another_encoding_keep_their_bytes(complete):
    text = CLEAN.replace("name", "Größe")
    complete(text.replace("?", "").encode("cp1252"), "--out=out.tsv")
    assert Path("out.tsv").read_bytes() == text.replace("?", "7.5").replace(",", "\t").encode("cp1252")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "in.csv: it is empty"),
        ("\n,,\n", "it is empty"),
        ("x,y\n", "holds no numbers"),
        ("t\n\nx,y\n1,2\n3,oops\n5,\n", "row 5, column 2: 'oops' is not a number"),
        ("1,oops\n3,4\n5,\n", "row 1, column 2: 'oops' is not a number"),
        ("x,y\noops,2\n3,4\n5,\n", "row 2, column 1: 'oops' is not a number"),
        ("x,y\n1,2\n3,1_0\n5,\n", "'1_0' is not a number"),
        ("x,y,z\n$1,2,3\n$3,4,4\n$5,1,\n", "row 2, column 1: '$1' is not a number. Save plain numbers"),
        ('x,y\n1.5,"1,234.5"\n5,\n', "no thousands separators"),
        ("1,2\n-inf,4\n5,\n", "row 2, column 1: '-inf' is infinite"),
        ("1,2\n3,1e999\n5,\n", "row 2, column 2: '1e999' is infinite"),
        (",2,3\n4,5,\n7,8,9\n", "row 1 could be a header with an empty corner"),
        ("1,2,3\n4,5\n", "row 2 has 2 cells, but row 1 has 3"),
        ("x,y,z\n1,,2\n3,,4\n", "column 2 has no known number"),
        ("x,y\n1,\n,4\n", "needs complete rows"),
        ('1,2\n3,\n"4,5\n6,7\n', "quote left open"),
        ("1,2\n3,\n".encode("utf-16"), "Save it as CSV UTF-8"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(complete, content, message):
    assert message in complete(content, "--out=out.csv", status=2)
    assert not Path("out.csv").exists()


def test_nothing_is_overwritten_and_sizes_are_limited(complete, icl, monkeypatch):
    assert "exists already" in complete("1,2\n3,\n", "--out=in.csv", status=2)
    assert "Cannot read gone.csv" in icl("complete", "gone.csv", status=2).err
    assert complete("1,2\n3,4\n") == "1,2\n3,4\n"
    monkeypatch.setattr(cells, "MAX_CELLS", 3)
    assert "limit of 3 cells" in complete("1,2\n3,\n", status=2)
    monkeypatch.setattr(matrix_text, "MAX_FILE_BYTES", 3)
    assert "larger than the limit" in complete("1,2\n3,\n", status=2)


def filled(matrix):
    return icl_lightning.complete(matrix).values


@pytest.mark.parametrize("digits", [6, 13, 14, 15, 17])
def test_any_rows_by_any_columns_of_a_rounded_low_rank_matrix(complete, digits):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(30, 4)) @ rng.normal(size=(4, 33))
    cells = np.char.mod(f"%.{digits}g", truth)
    cells[np.ix_([0, 7, 29], [0, 5])] = ""
    out = np.array(list(csv.reader(io.StringIO(complete("".join(",".join(row) + "\n" for row in cells))))))
    assert (out == cells)[cells != ""].all()
    assert_allclose(out.astype(float), truth, atol=max(10.0 ** (3 - digits), 1e-8))


def test_a_kernel_matrix_is_extended():
    points = np.random.default_rng(0).normal(size=60)
    kernel = np.exp(-(np.subtract.outer(points, points) ** 2) / 2)
    holed = kernel.copy()
    holed[:2, :2] = np.nan
    assert_allclose(filled(holed), kernel, atol=1e-7)


def test_npy_files(icl):
    np.save("in.npy", np.array([[1, 2], [3, 6], [0.1, np.nan]], dtype=np.float32))
    assert icl("complete", "in.npy").out == "1.0,2.0\n3.0,6.0\n0.1,0.2\n"
    assert "are for text" in icl("complete", "in.npy", "--header", status=2).err
    icl("complete", "in.npy", "--out=out.npy")
    assert np.load("out.npy").dtype == np.float32
    assert_allclose(np.load("out.npy"), np.float32([[1, 2], [3, 6], [0.1, 0.2]]))
    bad = {"shape (3,)": np.ones(3), "complex": np.ones((2, 2)) * 1j, "row 1, column 2 is infinite": [[1, np.inf]]}
    for message, array in {**bad, "not a whole .npy": np.array([[None]])}.items():
        np.save("bad.npy", array)
        assert message in icl("complete", "bad.npy", status=2).err
    np.lib.format.open_memmap("huge.npy", "w+", np.int8, (4000, 4000))
    assert "limit of 10,000,000" in icl("complete", "huge.npy", status=2).err


def test_binary_formats_are_refused_and_other_names_get_text(complete):
    for name in ("out.xlsx", "out.PARQUET", "out.csv.gz"):
        assert "--out cannot write" in complete(CLEAN, f"--out={name}", status=2)
        assert not Path(name).exists()
    complete(CLEAN, "--out=out.dat")
    assert Path("out.dat").read_text() == CLEAN.replace("?", "7.5")


@pytest.mark.parametrize("gap", [" ", "   "])
def test_numbers_between_spaces_before_a_tab(complete, gap):
    text = "".join(f'{line.replace(",", gap)}\t"a b"\n' for line in BARE.split())
    assert complete(text).splitlines()[1] == '2.5 7.5 2.5 "a b"'


def test_a_constant_is_fitted_by_default_and_a_poor_fit_is_warned_of(icl):
    Path("in.csv").write_text("celsius,fahrenheit\n5,41\n20,68\n10,50\n30,86\n100,\n")
    for flags in ([], ["--intercept"]):
        result = icl("complete", "in.csv", *flags)
        assert result.out.endswith("100,212\n") and "Warning" not in result.err
    without = icl("complete", "in.csv", "--no-intercept").err
    # The slope is 4645 / 1425, the residuals' squares sum to 1059.9, and the leverage is 100^2 / 1425.
    assert "Row 6, column 2 'fahrenheit': 325.965, standard error 53.2 (df = 3)." in without
    assert "Warning: The fit is poor" in without


def test_the_command_and_python_say_why_a_hole_stays_empty(icl):
    Path("in.csv").write_text(text := "x,flag,y\n1,0,3\n5,0,15\n2,0,6\n4,1,?\n7,0,\n")
    result = icl("complete", "in.csv", status=1)
    assert result.out == text.replace("7,0,", "7,0,21") and "Filled 1 of 2 holes" in result.err
    assert "left empty: 1" in icl("complete", "in.csv", "--out=out.csv", status=1).err
    assert Path("out.csv").read_text() == result.out
    icl("complete", "in.csv", "--skip-rows=5")  # A hole in a row that is not data is no failure.
    assert "Warning: Not filled: row 5: it is not in the span" in result.err
    with pytest.warns(UserWarning, match="row 5: it is not in the span"):
        icl_lightning.complete("in.csv")


@settings(max_examples=40)
@given(arrays(float, array_shapes(min_dims=2, max_dims=2), elements=st.sampled_from([np.nan, 0, 1, 2, 3, 7.5, 1e200])))
def test_any_small_table_is_filled_or_refused_and_keeps_its_numbers(table):
    with suppress(icl_lightning.UsageError):
        result, known = icl_lightning.complete(table), ~np.isnan(table)
        assert (result.values == table)[known].all()
        assert (np.isnan(result.values) == np.isnan(result.errors))[~known].all()


def test_a_row_without_numbers_stays_empty_or_gets_the_means(complete):
    text = "k,x,y\na,1,2\nb,,\nc,5,10\nd,4,\n"
    assert complete(text, status=1) == text.replace("4,", "4,8")
    assert "b,3,6\n" in complete(text, "--intercept")

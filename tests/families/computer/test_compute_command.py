"""`icl compute`, on programs and data as people write them."""

import io
import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import python

from icl_lightning import FleqMachine, SubleqMachine, UsageError, compute, load_program
from icl_lightning.families.computer import DEFAULT_BITS, DEFAULT_LARGEST
from icl_lightning.families.computer.punchcard import look_inside
from icl_lightning.tables import Layout, read_numbers

# It prints from address 17 on, by adding 1 to two of its own addresses, until it meets a zero.
GREETING = "15 17 -1 17 -1 -1 16 1 -1 16 3 -1 15 15 0 0 -1 72 105 10 0"


@pytest.fixture(autouse=True)
def empty_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))


def saved(name, text):
    Path(name).write_bytes(text.encode())
    return name


def test_listing_the_programs_does_not_import_torch():
    code = "from icl_lightning.cli.computer import compute; import sys; compute(); assert 'torch' not in sys.modules"
    assert "backprop" in python("-c", code)


def test_an_image_and_its_json(icl):
    assert icl("compute", saved("greeting.txt", GREETING)).out == "Hi\n"
    memory = [*map(int, GREETING.split())] + [0] * 235
    memory[1] = memory[3] = 20
    report = json.loads(icl("compute", "greeting.txt", "--json").out)
    assert report == {"steps": 16, "halted": True, "memory": memory, "output": "Hi\n"}


@pytest.mark.parametrize(
    "text",
    [
        "\N{ZERO WIDTH NO-BREAK SPACE}# Title: hi\r\n\r\n3, -1, 0,\r\n+72",
        "[3,\t\N{MINUS SIGN}1, 0, 72]  # From a web page.",
        "SUBLEQ h, -1, 0\nh: . 'H'",
        'start: h (-1) start; . h: "H"',
        "?+2 -1 0\n. 0x48",
    ],
)
def test_ways_to_write_one_program(text):
    assert load_program(saved("program", text)).words == [3, -1, 0, 72]


def test_an_empty_cell_that_moves_later_words_gets_a_warning():
    with pytest.warns(UserWarning, match="line 2: an empty cell"):
        assert load_program(saved("image.csv", "3,-1,0,,\n72,,1")).words == [3, -1, 0, 72, 1]


def test_input_is_read_byte_by_byte_and_ends_in_minus_one(icl, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("é".encode())))
    saved("read.subleq", "show x y z\n-1 x; -1 y; -1 z; x -1; y -1; Z Z -1\n. x: 0 y: 0 z: 0 Z: 0")
    assert icl("compute", "read.subleq").out == "é\nx = 195\ny = 169\nz = -1\n"


def test_bits_and_memory_set_the_machine(icl):
    saved("wraps", "6 7 3 8 8 -1 -100 100 0")
    assert [json.loads(icl("compute", "wraps", "--json", f"--bits={n}").out)["memory"][7] for n in (8, 9)] == [-56, 200]
    assert len(json.loads(icl("compute", saved("long", "0 0 -1" + " 0" * 300), "--json").out)["memory"]) == 512


def test_a_program_that_never_halts_stops_at_the_limit(icl):
    result = icl("compute", saved("loop", "3 3 0 0"), "--max-steps=5", "--json", status=1)
    assert "limit of 5 steps" in result.err
    assert json.loads(result.out).items() >= {"steps": 5, "halted": False}.items()
    icl("compute", saved("greeting", GREETING), "--max-steps=16")


def test_the_suggested_memory_is_enough(icl):
    message = icl("compute", saved("far", "0 1024 -1"), status=2).err
    (cells,) = re.findall(r"--memory (\d+)", message)
    assert icl("compute", "far", "--memory", cells).status == 0 and cells == "2048"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("o -1 ?+1\nk -1 ?+1\nZ Z -1\no:111 k:107\nZ:0", [9, -1, 3, 10, -1, 6, 11, 11, -1, 111, 107, 0]),
        ("Z Z ?+4\nZ:0 ? 7\nZ\nZ Z (?-2)\n1 2 3 4 end:end", [3, 3, 6, 0, 4, 7, 3, 3, 9, 3, 3, 9, 1, 2, 3, 4, 16]),
        ('SUBLEQ t, -1, ?+1\nt: "ok" 0\n. ?', [3, -1, 3, 111, 107, 0, 6]),
    ],
)
def test_the_esolang_wikis_assembly(icl, text, words):
    assert load_program(saved("wiki", text), esolang=True).words == words
    with pytest.warns(UserWarning, match="line 1: .* --esolang"), suppress(UsageError):
        load_program("wiki")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Z\nprint:\na:0 (-1)\nZ Z -1\nZ:0 7", [9, 9, 3, 0, -1, 6, 9, 9, -1, 0, 7]),
        ("Z Z go\ngo: 0 -1\n. Z:0", [6, 6, 3, 0, -1, 6, 0]),
    ],
)
def test_two_numbers_are_an_instruction_if_code_runs_into_them_or_data_has_dots(text, words):
    assert load_program(saved("wiki", text), esolang=True).words == words == load_program("wiki").words[: len(words)]


def test_the_hint_at_the_esolang_flag_is_for_sources_that_need_it(icl):
    saved("wiki", "# Two letters.\no -1 ?+1\nZ Z ?+1\nk -1 ?+1\nZ Z -1\no:111 k:107 Z:0")
    assert icl("compute", "wiki", "--esolang")[1:] == ("ok", "")
    assert re.match(r"icl: wiki, line 2: \?\+1 .* --esolang", icl("compute", "wiki", status=2).err)
    saved("ours", "Z Z ?+3  # Not ?+1\nZ Z -1\n?+5 -1 ?\nZ Z -1\n. 33 Z: 0 ?+1")
    assert icl("compute", "ours")[1:] == ("!", "")


@pytest.mark.parametrize("flags", [[], ["--trace"]])
def test_ctrl_c_reports_the_step(icl, monkeypatch, flags):
    def interrupt(size):
        raise KeyboardInterrupt

    monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=SimpleNamespace(read=interrupt)))
    result = icl("compute", saved("waits", "Z; Z; Z; -1 Z\n. Z: 0"), *flags, status=130)
    assert result.err.endswith("waits was interrupted after step 3.\n")


def test_only_a_terminal_shows_progress_and_it_is_erased(icl, monkeypatch):
    monkeypatch.setattr("icl_lightning.cli.computer._SECONDS_BETWEEN_REPORTS", 0)
    assert icl("compute", saved("greeting", GREETING))[1:] == ("Hi\n", "")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    result = icl("compute", "greeting")
    assert result.out == "Hi\n" and "[step 16, " in result.err and result.err.endswith("\x1b8\x1b[K")


def test_users_data(icl):
    assert icl("compute", "gcd", "--set", "a=84", "--set", "b=36").out == "gcd = 12\n"
    saved("points.csv", "x1,x2,y\n1,0,4\n0,1,-2\n")
    fitted = icl("compute", "sgd", "--data", "xs,ys=points.csv", "--set", "rate=0.5", "--set", "epochs=2")
    assert fitted.out == "w = 3 -1.5\nprediction = 1.5\n"


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2\n3,4",
        "\N{ZERO WIDTH NO-BREAK SPACE}My points\r\n\r\nx1;x2\r\n1,5;-2\r\n;\r\n3;4\r\n",
        '"a"\t"b"\n"1.5"\t"\N{MINUS SIGN}2"\n3\t4E0\n\n',
        "# From savetxt\n 1.500e+00  -2.000e+00\n 3.000e+00   4.000e+00\n",
    ],
)
def test_tables_as_people_save_them(text):
    assert read_numbers(Path(saved("table.csv", text)), Layout()).tolist() == [[1.5, -2], [3, 4]]


@pytest.mark.parametrize(
    ("name", "text", "causes"),
    [
        ("a", "0 0 -1\n1 2.5 3", ["line 2", "'2.5'"]),
        ("a", "0 0 -1\n32768", ["line 2", "16 bits"]),
        ("a", "Z Z -1\nZ Z loop\n. Z: 0 lop: 0", ["line 2", "unknown label 'loop'", "'lop'"]),
        ("a", "Z Z -1\nZ Z Z Z\n. Z: 0", ["line 2", "1 to 3 addresses"]),
        ("a", 't -1\n0 0 -1\nt: "ok"', ["line 3", "--esolang"]),
        ("a", "Z: Z Z -1\n. Z: 0", ["line 2", "already on line 1"]),
        ("a", 'Z Z -1\n. Z: "open', ["line 2"]),
        ("a", "6 6 3\n6 256 0\n0", ["step 2", "line 2", "address 256", "Try --memory 512."]),
        ("a", "-2 0 0", ["step 1", "address -2", "No --memory"]),
        ("a", "-1 -1 0", ["step 1", "address -1"]),
        ("a", "0 0 254", ["step 2", "254", "--memory 512"]),
        ("a", "# Nothing.", ["0 words"]),
        pytest.param(
            "a", "0\n" * 32769, ["line 32769", "32768 cells", "--memory 65536 with --bits 17"], id="past memory"
        ),
        pytest.param("a", "0 " * 70_000, ["line 1", "65536"], id="past the limit"),
        ("a.fleq", "scalar a = 1\nb = a + a", ["line 2", "unknown function 'a'"]),
        ("a.fleq", "scalar a = 1\nb = add a c", ["line 2", "unknown variable 'c'"]),
        ("a.fleq", "scalar a = 1\ngoto end", ["line 2", "unknown label 'end'"]),
        ("a.fleq", "scalar a = 1\nprint a", ["line 2", "not a statement"]),
        ("a.fleq", "vector a = 1 2\nb = add a 1", ["line 2", "shapes must be equal"]),
        ("a.fleq", "halt\nmatrix a = 1 2; 3", ["line 2", "row 2 has 1"]),
        ("a.fleq", "halt\nscalar a = 1e13", ["line 2", "limit"]),
        ("a.fleq", "halt\nvector a[33] = zeros", ["line 2", "32 x 32"]),
        ("a.fleq", "halt\nscalars a[16384] = zeros", ["line 2", "16384 columns"]),
        ("a.fleq", "a = copy -1\nb = sqrt a", ["step 2", "line 2", "out of range"]),
        ("a.fleq", "a = copy 1e12\na = add a a", ["step 2", "line 2", "limit"]),
    ],
)
def test_a_bad_program_names_its_line_or_step(icl, name, text, causes):
    message = icl("compute", saved(name, text), status=2).err
    assert all(cause in message for cause in causes) and len(message) < 400, message


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["invers"], "'inverse'"),
        (["gcd", "--bits=33"], "between 4 and 32"),
        (["gcd", "--set=a=40000"], "the data for a"),
        (["gcd", "--set=a=1.5"], "whole numbers"),
        (["gcd", "--set=q=1"], "unknown data 'q'"),
        (["inverse", "--bits=8"], "does not apply"),
        (["inverse", "--esolang"], "does not apply"),
        (["inverse", "--set=A=1 2 3; 4 5 6"], "A.rows is 2"),
        (["inverse", "--data=A=hole.csv"], "row 2, column 1 has no number"),
        (["inverse", "--data=A=thousands.csv"], "decimals or thousands"),
        (["sgd", "--data=xs,ys=unlabelled.csv"], "column 3 has no number"),
        (["sgd", "--data=xs,ys=numbered.csv"], "header or data"),
        (["sgd", "--set=ys=1 2"], "must be 6"),
    ],
)
def test_bad_arguments_name_their_cause(icl, arguments, cause):
    saved("unlabelled.csv", "a,b,y\n1,2,\n3,4,")
    saved("numbered.csv", "0,1,2\n0.5,2,3")
    saved("hole.csv", "1,2\n,4")
    saved("thousands.csv", "1,200;2\n3;4")
    assert cause in icl("compute", *arguments, status=2).err


def test_the_trace_has_a_line_for_each_step(icl):
    result = icl("compute", saved("greeting", GREETING), "--trace")
    lines = result.err.splitlines()
    assert result.out == "Hi\n" and len(lines) == 16 and lines[1].endswith("prints 'H'")
    assert lines[2] == "step 3  pc 6 -> 9  16 1 -1: mem[1] = 17 - (-1) = 18"
    assert icl("compute", "calculator", "--trace").err.startswith("step 1  pc 0 -> 1  line 6: sum = add a b: sum = 8.5")


@pytest.mark.parametrize("program", ["hello", "calculator"])
def test_the_figure_is_drawn_and_overwrites_nothing(icl, program):
    icl("compute", program, "--figure=card.png", "--figure-step=3")
    content = Path("card.png").read_bytes()
    assert "exists" in icl("compute", program, "--figure=card.png", status=2).err
    assert content.startswith(b"\x89PNG") and Path("card.png").read_bytes() == content


def test_the_figure_shows_the_step():
    figures = []
    compute(saved("one", "3 4 -1 9 2"), on_step=lambda before, after: figures.append(after.plot(before)))
    (figure,) = figures
    (attention,) = (axes for axes in figure.axes if axes.get_label() == "attention")
    assert figure.get_suptitle() == "Step 1, pc 0.  3 4 -1: mem[4] = 2 - 9 = -7"
    assert (attention.collections[0].get_array().argmax(axis=1) - 2).tolist() == [0, 1, 2, 3, 4, 4]


def test_the_figures_attention_points_at_the_instruction_and_its_operands():
    machine = SubleqMachine()
    _, attention = look_inside(machine, next(machine.trace([[7, 5, -1]]))[0].state)
    cells = {"fetch a": 0, "fetch b": 1, "fetch c": 2, "read a": 7, "read b": 5, "write": 5}
    torch.testing.assert_close(attention, {name: torch.eye(257)[1 + cell] for name, cell in cells.items()})

    machine = FleqMachine(size=3)
    program = load_program(saved("add.fleq", "vector u = 1 2\nvector v = 3 4\nv = add u v  goto halt"))
    _, attention = look_inside(machine, next(machine.trace([program]))[0].state)
    assert [int(each.argmax()) for each in attention.values()] == [0, 1, 2, 3, 4, 4]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--set=a"], "--set takes NAME=VALUES"),
        (["--data=two.csv"], "--data takes NAME=FILE"),
        (["--set=a=1", "--data=a=two.csv"], "a is given twice"),
        (["--data=a,b,c=two.csv"], "2 columns, too few"),
    ],
)
def test_data_that_cannot_be_given_to_names_is_refused(icl, flags, cause):
    Path("two.csv").write_text("1,2\n3,4\n")
    assert cause in icl("compute", "sgd", *flags, status=2).err


def test_the_help_gives_the_defaults_that_the_machines_have(icl):
    text = " ".join(icl("compute", "--help").out.split())
    assert f"word. By default, {DEFAULT_BITS}." in text
    assert f"with it. By default, {DEFAULT_LARGEST:,.0f}." in text

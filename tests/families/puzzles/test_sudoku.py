"""Sudoku against a solver in plain Python, and against its symmetries."""

from functools import cache
from itertools import islice
from pathlib import Path

import pytest
import torch
from helpers import HARD_SUDOKU as HARD
from helpers import SUDOKU, SUDOKU_SOLVED
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import icl_lightning as icl
from icl_lightning.families.puzzles import sudoku_search as search
from icl_lightning.families.puzzles.sudoku_text import read_puzzles

PLACES = [(cell // 9, cell % 9, cell // 27 * 3 + cell % 9 // 3) for cell in range(81)]
UNITS = [[cell for cell in range(81) if PLACES[cell][kind] == index] for kind in range(3) for index in range(9)]
PEERS = [{each for unit in UNITS if cell in unit for each in unit} - {cell} for cell in range(81)]
ROWS = [SUDOKU[start : start + 9] for start in range(0, 81, 9)]


def digits(text):
    return [int(each) for each in text.replace(".", "0")]


def options(grid):
    return {cell: set(range(1, 10)) - {grid[each] for each in PEERS[cell]} for cell in range(81) if not grid[cell]}


def solutions(grid):
    if any(grid[cell] and grid[cell] == grid[each] for cell in range(81) for each in PEERS[cell]):
        return
    if not (left := options(grid)):
        yield grid
        return
    cell = min(left, key=lambda cell: len(left[cell]))
    for digit in left[cell]:
        yield from solutions([*grid[:cell], digit, *grid[cell + 1 :]])


def singles(grid):
    left = options(grid)
    forced = [(cell, *each) for cell, each in left.items() if len(each) == 1]
    for unit, digit in ((unit, digit) for unit in UNITS for digit in range(1, 10)):
        places = [cell for cell in unit if digit in left.get(cell, ())]
        forced += [(*places, digit)] * (len(places) == 1)
    return singles([dict(forced).get(cell, each) for cell, each in enumerate(grid)]) if forced else grid


@cache
def held_out():
    return icl.SudokuTask().batch("validation", 0)


@given(st.sets(st.integers(0, 80), min_size=30, max_size=60), st.integers(0, 80), st.integers(0, 9))
def test_the_search_counts_solutions_as_plain_backtracking_does(blanks, cell, digit):
    grid = [0 if place in blanks else each for place, each in enumerate(digits(SUDOKU_SOLVED))]
    for grid[cell] in (0, digit):
        found, (count, solution) = list(islice(solutions(grid), 2)), search.solve(torch.tensor([grid]))
        assert int(count) == len(found) and (len(found) != 1 or solution.tolist() == found)


def test_generated_puzzles_are_minimal_and_singles_go_as_far_as_by_hand():
    puzzles, solved = held_out().inputs, held_out().targets + 1
    assert [list(islice(solutions(each), 2)) for each in puzzles[:2].tolist()] == [
        [each] for each in solved[:2].tolist()
    ]
    assert (search.solve(puzzles)[0] == 1).all()
    one_less = puzzles[:3, None].where(~torch.eye(81, dtype=torch.bool), 0)[puzzles[:3] > 0]
    assert (search.solve(one_less)[0] == 2).all()
    assert search.fill_singles(puzzles[:16]).tolist() == [singles(each) for each in puzzles[:16].tolist()]


def test_symmetries_keep_a_puzzle_solved_and_keep_its_fingerprint(rng):
    pairs = torch.stack([held_out().inputs, held_out().targets + 1], dim=1)
    moved = search.shuffled(pairs, rng)
    assert torch.equal(search.solve(moved[:, 0])[1], moved[:, 1]) and (moved != pairs).flatten(1).any(dim=1).all()
    prints = search.fingerprint(pairs[:, 1])
    assert torch.equal(search.fingerprint(moved[:, 1]), prints) and len(prints.unique()) == len(prints)
    training = icl.SudokuTask(pool=16).batch("train", 0)
    assert (prints % 4 == 0).all() and (search.fingerprint(training.targets + 1) % 4 != 0).all()


def test_a_curriculum_fills_in_blanks():
    ramp = icl.RampCurriculum({"blanks": 10}, {"blanks": 60}, 1)
    easy, whole = (icl.SudokuTask(pool=16, curriculum=ramp).batch("train", step) for step in (0, 1))
    assert ((easy.inputs == 0).sum(dim=1) == 10).all() and ((whole.inputs == 0).sum(dim=1) > 50).all()
    assert torch.equal(easy.inputs[easy.inputs > 0], easy.targets[easy.inputs > 0] + 1)


@pytest.mark.parametrize("layout", ["cells", "candidates"])
def test_the_solvers_score_what_they_should(layout):
    Path("two.txt").write_text(f"{SUDOKU}\n{HARD}\n")
    task = icl.SudokuTask(format=layout, test_puzzles="two.txt")
    solvers = {"exact": icl.SudokuSolver().fit(task), "singles": icl.SudokuSolver(guesses=False).fit(task)}
    assert [(row.predictor, row.metric, row.x, row.value) for row in icl.evaluate(task, solvers)] == [
        ("exact", "exact_match", None, 1),
        ("exact", "solved_past_singles", None, 1),
        ("singles", "exact_match", None, 0.5),
        ("singles", "solved_past_singles", None, 0),
    ]
    typed = task.encode("\n".join(" ".join(SUDOKU[start : start + 9]) for start in range(0, 81, 9)))
    assert task.show(typed, solvers["exact"](typed)[0]) == SUDOKU_SOLVED


@pytest.mark.parametrize(
    "text",
    [
        f"{SUDOKU}\n",
        f"\ufeff{SUDOKU.replace('.', '0')}\r\n\r\n",
        f"# {HARD}\n  {SUDOKU} # From 2005\n#The end\n",
        f"My puzzles, 2026\nquizzes,solutions\n{SUDOKU},{SUDOKU_SOLVED}\n,\n",
        f'"Solution";"Puzzle"\n"{SUDOKU_SOLVED}";"{SUDOKU}"\n',
        f"source,question,answer,rating\nlist #7,{SUDOKU},{SUDOKU_SOLVED},18\n",
        f"0000183b305c {SUDOKU.replace('.', '0')}  1.2\n",
        f"1\t{SUDOKU}\teasy",
        "Grid 01\n" + "\n".join(ROWS).replace(".", "0"),
        "Grid 01\r\n" + "\r\n".join(",".join(row) for row in ROWS) + "\r\nThe end\r\n",
        "".join(
            f"{' '.join(row[:3])} | {row[3:6]} | {row[6:]}\n" + "---+---+---\n" * (at % 3 == 2)
            for at, row in enumerate(ROWS)
        ),
    ],
)
def test_a_file_as_people_keep_it(text):
    Path("puzzles.txt").write_bytes(text.encode())
    assert read_puzzles(Path("puzzles.txt")).tolist() == [[digits(SUDOKU), digits(SUDOKU_SOLVED)]]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (SUDOKU[1:], "line 3 must hold one puzzle"),
        (SUDOKU + "1", "line 3 must hold one puzzle"),
        (SUDOKU.replace(".", "x", 1), "line 3 must hold one puzzle"),
        (f"{SUDOKU} {HARD}", "line 3 must hold one puzzle"),
        (f"{SUDOKU},{SUDOKU_SOLVED[1:]}", "line 3 must hold one puzzle"),
        ("5.3007E+80", "line 3 must hold one puzzle"),
        (f"{SUDOKU[1:]},{SUDOKU_SOLVED}", "line 3 "),
        ("55" + SUDOKU[2:], "line 3 has no solution"),
        ("531" + SUDOKU[3:], "line 3 has no solution"),
        ("." * 81, "line 3 has several solutions"),
        (f"{HARD},{SUDOKU_SOLVED}", "line 3 has another solution"),
    ],
)
@pytest.mark.parametrize("before", ["puzzle", SUDOKU], ids=["first", "later"])
def test_a_bad_line_is_refused_by_its_number(line, problem, before):
    Path("puzzles.txt").write_text(f"{before}\n\n{line}\n{SUDOKU}\n")
    with pytest.raises(icl.UsageError, match=problem):
        read_puzzles(Path("puzzles.txt"))


def test_grids_on_nine_lines_follow_each_other_and_a_short_one_is_refused():
    Path("puzzles.txt").write_text("\n".join([*ROWS, "Second", *ROWS, *ROWS, "", HARD]))
    assert read_puzzles(Path("puzzles.txt"))[:, 0].tolist() == [*[digits(SUDOKU)] * 3, digits(HARD)]
    for lines, problem in [([*ROWS[:8], "Second", *ROWS], "line 9 must be row 9"), (ROWS[:4], "row 5 of the grid")]:
        Path("puzzles.txt").write_text("\n".join(lines))
        with pytest.raises(icl.UsageError, match=problem):
            read_puzzles(Path("puzzles.txt"))


def test_no_training_puzzle_is_a_test_puzzle_in_disguise(rng, capsys):
    def save(name, *grids):
        Path(name).write_text("".join("".join(map(str, each)) + "\n" for each in grids))

    disguised = search.shuffled(torch.tensor([[digits(SUDOKU)]]), rng)[0, 0].tolist()
    save("train.txt", disguised, digits(HARD))
    save("test.txt", digits(SUDOKU))
    batch = icl.SudokuTask(train_puzzles="train.txt", test_puzzles="test.txt").batch("train", 0)
    assert ((batch.inputs > 0).sum(dim=1) == 21).all() and "1 training" in capsys.readouterr().err
    with pytest.raises(icl.UsageError, match="Every training puzzle"):
        icl.SudokuTask(train_puzzles="test.txt", test_puzzles="train.txt").batch("train", 0)
    save("train.txt", held_out().inputs[5].tolist())
    replaced = (icl.SudokuTask(train_puzzles="train.txt").batch("validation", 0).inputs != held_out().inputs).any(dim=1)
    assert replaced.nonzero().tolist() == [[5]]


def test_each_head_sees_one_unit():
    task = icl.SudokuTask()
    model = icl.Transformer(task.spec, layers=1, width=24, heads=6, tokens="plain", mask=icl.SudokuMask())
    found = icl.capture(model, task.encode(SUDOKU), ["0.pattern", "output"])
    same = [[[a != b and a[head % 3] == b[head % 3] for b in PLACES] for a in PLACES] for head in range(6)]
    assert (found["0.pattern"][0] > 0).tolist() == same
    assert_close(model(task.encode(SUDOKU)), found["output"])  # That gathers the neighbours, and forms no pattern.
    with pytest.raises(icl.UsageError, match="multiple of 3"):
        icl.Transformer(task.spec, mask=icl.SudokuMask())


def test_a_model_of_sums_has_the_symmetries():
    task = icl.SudokuTask(format="candidates")
    model = icl.Transformer(task.spec, width=8, mixer=icl.SudokuSums(), tokens="plain", positions=icl.NoPositions())
    batch = task.encode(SUDOKU)

    def moved(values):
        grid = values.view(1, 3, 3, 3, 3, 9, *values.shape[2:])
        return grid.roll((1, 1), (1, 5)).flip(4).transpose(1, 3).transpose(2, 4).flatten(1, 5)

    assert_close(model(batch._replace(inputs=moved(batch.inputs))), moved(model(batch)), atol=1e-4, rtol=0)
    assert model(batch)[0, 18:27].std(dim=0).min() > 1e-3  # The digits of a blank cell differ.

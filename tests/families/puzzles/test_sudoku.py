"""Sudoku against a solver in plain Python, and against its symmetries."""

from functools import cache
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import HARD_SUDOKU as HARD
from helpers import SUDOKU, SUDOKU_SOLVED
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import icl_lightning as icl
from icl_lightning.families.puzzles import sudoku_file
from icl_lightning.families.puzzles import sudoku_search as search

PLACES = [(cell // 9, cell % 9, cell // 27 * 3 + cell % 9 // 3) for cell in range(81)]
UNITS = [[cell for cell in range(81) if PLACES[cell][kind] == index] for kind in range(3) for index in range(9)]
PEERS = [{peer for unit in UNITS if cell in unit for peer in unit} - {cell} for cell in range(81)]
ROWS = [SUDOKU[start : start + 9] for start in range(0, 81, 9)]


def digits(text):
    return [int(symbol) for symbol in text.replace(".", "0")]


def options(grid):
    return {cell: set(range(1, 10)) - {grid[peer] for peer in PEERS[cell]} for cell in range(81) if not grid[cell]}


def solutions(grid):
    if any(grid[cell] and grid[cell] == grid[peer] for cell in range(81) for peer in PEERS[cell]):
        return
    if not (left := options(grid)):
        yield grid
        return
    cell = min(left, key=lambda cell: len(left[cell]))
    for digit in left[cell]:
        yield from solutions([*grid[:cell], digit, *grid[cell + 1 :]])


def singles(grid):
    left = options(grid)
    forced = [(cell, *choices) for cell, choices in left.items() if len(choices) == 1]
    for unit, digit in ((unit, digit) for unit in UNITS for digit in range(1, 10)):
        places = [cell for cell in unit if digit in left.get(cell, ())]
        forced += [(*places, digit)] * (len(places) == 1)
    return singles([dict(forced).get(cell, digit) for cell, digit in enumerate(grid)]) if forced else grid


def read_puzzles(path):
    file = sudoku_file.open_puzzles(path)
    file.use(torch.arange(len(file)))
    return file.pairs


def save_pairs(name, pairs):
    """In the form of Sudoku-Extreme's files."""
    texts = (["".join(map(str, grid)).replace("0", ".") for grid in pair] for pair in pairs.tolist())
    lines = "".join(f"list,{puzzle},{solution},7\n" for puzzle, solution in texts)
    Path(name).write_text("source,question,answer,rating\n" + lines)


@pytest.fixture
def solved(monkeypatch):
    """The puzzles that reach the search, from files of which only the first two are solved in advance."""
    puzzles, solve = [], search.solve
    monkeypatch.setattr(search, "solve", lambda grids: puzzles.extend(grids.tolist()) or solve(grids))
    monkeypatch.setattr(sudoku_file, "SOLVED_FIRST", 2)
    monkeypatch.setattr(sudoku_file, "_opened", {})
    return puzzles


@cache
def held_out():
    return icl.SudokuTask().batch("validation", 0)


@given(st.sets(st.integers(0, 80), min_size=30, max_size=60), st.integers(0, 80), st.integers(0, 9))
def test_the_search_counts_solutions_as_plain_backtracking_does(blanks, cell, digit):
    grid = [0 if place in blanks else solved for place, solved in enumerate(digits(SUDOKU_SOLVED))]
    for grid[cell] in (0, digit):
        found, (count, solution) = list(islice(solutions(grid), 2)), search.solve(torch.tensor([grid]))
        assert int(count) == len(found) and (len(found) != 1 or solution.tolist() == found)


def test_generated_puzzles_are_minimal_and_singles_go_as_far_as_by_hand():
    puzzles, solved = held_out().inputs, held_out().targets + 1
    assert [list(islice(solutions(grid), 2)) for grid in puzzles[:2].tolist()] == [
        [grid] for grid in solved[:2].tolist()
    ]
    assert (search.solve(puzzles)[0] == 1).all()
    one_less = puzzles[:3, None].where(~torch.eye(81, dtype=torch.bool), 0)[puzzles[:3] > 0]
    assert (search.solve(one_less)[0] == 2).all()
    assert search.fill_singles(puzzles[:16]).tolist() == [singles(grid) for grid in puzzles[:16].tolist()]


def test_symmetries_keep_a_puzzle_solved_and_keep_its_fingerprint(rng):
    pairs = held_out_pairs()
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
        "\r".join(",".join(f"{digit}.0" for digit in digits(row)) for row in ROWS),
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


@pytest.mark.parametrize("row", ["5,3,,,7,,,,", "5 3 . . 7 . . . n/a", "53..7...", "53xx7xxxx"])
@pytest.mark.parametrize("before", [[], ROWS], ids=["first", "later"])
def test_a_damaged_first_row_is_not_taken_for_a_title(row, before):
    Path("puzzles.txt").write_text("\n".join([*before, row, *ROWS[1:], *ROWS]))
    with pytest.raises(icl.UsageError, match=f"line {len(before) + 1} must be row 1 .* 0 for a blank"):
        read_puzzles(Path("puzzles.txt"))


def test_what_is_no_text_file_is_refused_with_the_reason(monkeypatch):
    Path("wide.txt").write_text(SUDOKU, encoding="utf-16")
    for name, problem in (("wide.txt", "UTF-16"), ("missing.txt", "Cannot read"), (".", "Cannot read")):
        with pytest.raises(icl.UsageError, match=problem):
            read_puzzles(Path(name))
    monkeypatch.setattr(sudoku_file, "MAX_BYTES", 80)
    with pytest.raises(icl.UsageError, match="larger than the limit"):
        read_puzzles(Path("wide.txt"))


@given(st.integers(0, 80), st.integers(0, 80), st.sets(st.integers(0, 80), max_size=9))
def test_a_stated_solution_is_checked_as_by_hand(first, second, clues):
    swapped, right = digits(SUDOKU_SOLVED), digits(SUDOKU_SOLVED)
    swapped[first], swapped[second] = swapped[second], swapped[first]
    latin_square = [(cell // 9 + cell) % 9 + 1 for cell in range(81)]  # Only its boxes are wrong.
    puzzle = [digit * (cell in clues) for cell, digit in enumerate(right)]
    for grid in (swapped, latin_square, [digit % 9 + 1 for digit in right]):
        is_full = all({grid[cell] for cell in unit} == set(range(1, 10)) for unit in UNITS)
        has_clues = all(grid[cell] == right[cell] for cell in clues)
        assert search.is_solution(torch.tensor([puzzle]), torch.tensor([grid])).item() == (is_full and has_clues)


def test_a_fingerprint_is_the_one_that_stored_models_were_split_by():
    assert search.fingerprint(torch.tensor([digits(SUDOKU_SOLVED)])).item() == 4831759676394159822


def held_out_pairs():
    return torch.stack([held_out().inputs, held_out().targets + 1], dim=1)


def test_a_sample_is_the_seeds_and_is_all_that_a_model_remembers(solved, rng, capsys):
    pairs = held_out_pairs()[:40]
    save_pairs("train.csv", pairs)
    save_pairs("test.csv", search.shuffled(pairs[:20], rng))
    files = {"train_puzzles": "train.csv", "test_puzzles": "test.csv", "train_sample": 8, "batch_size": 256}
    allowed, samples = set(search.fingerprint(pairs[20:, 1]).tolist()), []
    task = icl.SudokuTask(**files)
    for task.seed in (1, 2, 1):
        samples.append(set(search.fingerprint(task.batch("train", 0).targets + 1).tolist()))
        assert len(samples[-1]) == 8 and allowed > samples[-1] == set(task.training_fingerprints().tolist())
    assert samples[0] == samples[2] != samples[1] and "left out" in capsys.readouterr().err
    assert len(icl.SudokuTask(pool=16, train_sample=5).training_fingerprints()) == 5


def test_only_puzzles_that_are_used_are_solved_and_none_twice(solved):
    pairs = held_out_pairs()
    Path("bare.txt").write_text("".join("".join(map(str, puzzle)) + "\n" for puzzle in pairs[:, 0].tolist()))
    batch = icl.SudokuTask(train_puzzles="bare.txt", train_sample=5).batch("train", 0)
    assert len(solved) == 5 and search.is_solution(batch.inputs, batch.targets + 1).all()

    solved.clear()
    for name in ("test.csv", "copy.csv"):
        save_pairs(name, pairs)
        task = icl.SudokuTask(test_puzzles=name)
        assert task.available("test") == 128 and torch.equal(task.examples_at(torch.tensor([9])).inputs, pairs[9:10, 0])
    assert solved == pairs[[0, 1, 9], 0].tolist()


def test_a_late_wrong_solution_is_refused_at_once_and_a_second_solution_when_it_is_scored(solved):
    pairs = held_out_pairs()
    pairs[100, 0, 9:] = 0
    save_pairs("test.csv", pairs)
    task = icl.SudokuTask(test_puzzles="test.csv")
    assert task.available("test") == 128
    with pytest.raises(icl.UsageError, match=r"test\.csv: the puzzle on line 102 has several solutions"):
        task.batch("test", 0)
    pairs[90, 1] = pairs[91, 1]
    save_pairs("test.csv", pairs)
    with pytest.raises(icl.UsageError, match="line 92 has another solution"):
        icl.SudokuTask(test_puzzles="test.csv").available("test")


def test_a_file_that_was_opened_in_lightnings_inference_mode_can_be_scored_outside_it(solved):
    save_pairs("test.csv", held_out_pairs()[:9])
    with torch.inference_mode():
        icl.SudokuTask(test_puzzles="test.csv").available("test")
    assert torch.equal(icl.SudokuTask(test_puzzles="test.csv").batch("test", 0).inputs, held_out().inputs[:9])


def test_validation_leaves_out_what_a_model_trained_on_without_reading_its_file():
    save_pairs("train.csv", held_out_pairs()[5:6])
    model = SimpleNamespace(trained_on=icl.SudokuTask(train_puzzles="train.csv").training_fingerprints())
    Path("train.csv").unlink()
    batch = icl.SudokuTask(train_puzzles="train.csv").for_model(model).batch("validation", 0)
    assert (batch.inputs != held_out().inputs).any(dim=1).nonzero().tolist() == [[5]]


def test_no_training_puzzle_is_a_test_puzzle_in_disguise(rng, capsys):
    def save(name, *grids):
        Path(name).write_text("".join("".join(map(str, grid)) + "\n" for grid in grids))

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

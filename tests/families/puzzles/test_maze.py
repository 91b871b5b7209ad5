"""Mazes against SciPy's shortest paths."""

import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import shortest_path
from torch.testing import assert_close

import icl_lightning as icl
from icl_lightning.families.puzzles.maze import cells_of, on_path

DRAWN = "#######/#S#E  #/# ### #/# # # #/# # # #/#     #/#######"


def graph(maze, size):
    linked = np.zeros((size**2, size**2))
    for cell, token in enumerate(maze):
        for side, step in enumerate((-size, 1, size, -1)):
            if token >> side & 1:
                linked[cell, cell + step] = 1
    return linked


@given(st.integers(4, 9), st.integers(0, 99))
def test_a_maze_is_a_tree_and_its_targets_are_the_shortest_path(size, seed):
    batch = icl.MazeTask(size=size, pool=2, batch_size=1, seed=seed).batch("train", 0)
    linked = graph(cells_of(batch)[0].tolist(), size)
    distances = shortest_path(linked)
    assert (linked == linked.T).all() and linked.sum() == 2 * (size**2 - 1) and np.isfinite(distances).all()
    first, second = (cells_of(batch)[0] >= 16).nonzero().flatten().tolist()
    assert batch.targets[0].tolist() == (distances[first] + distances[second] == distances[first, second]).tolist()


def test_no_training_maze_is_a_test_maze_turned_or_mirrored():
    def shapes(batch):
        """Each maze as the least of its eight images. At this size, equal mazes are common."""
        cells = np.arange(16).reshape(4, 4)
        orders = [np.rot90(image, turns).flatten() for image in (cells, cells.T) for turns in range(4)]
        return [min(graph(maze, 4)[order][:, order].tobytes() for order in orders) for maze in cells_of(batch).tolist()]

    task = icl.MazeTask(size=4, pool=512, batch_size=512)
    trained, tested = shapes(task.batch("train", 0)), shapes(task.batch("test", 0))
    assert len(set(tested)) < len(tested) and not set(trained) & set(tested)


def test_a_seed_gives_the_mazes_that_stored_runs_were_trained_and_tested_on():
    task = icl.MazeTask(size=7, pool=64, seed=3)
    cells = torch.cat([cells_of(task.batch(split, 0)) for split in ("train", "test")])
    assert zlib.crc32(bytes(cells.flatten().tolist())) == 2145956686


def test_a_maze_that_is_open_at_its_edge_changes_no_other(rng):
    mazes = cells_of(icl.MazeTask(size=5, pool=8, batch_size=8).batch("train", 0))
    damaged = mazes.clone()
    damaged[1::2] = torch.randint(16, (4, 25), generator=rng)
    assert torch.equal(on_path(damaged)[::2], on_path(mazes)[::2])


def test_a_drawing_is_read_and_solved():
    task = icl.MazeTask()
    batch = task.encode(DRAWN.replace("/", "\n").lower())
    assert cells_of(batch).tolist() == [[20, 18, 12, 5, 4, 5, 3, 11, 9]]
    assert task.show(batch, icl.MazeSolver()(batch)[0]) == "ooo/o.o/ooo"
    for bad in (DRAWN[1:], DRAWN.replace("S", " "), DRAWN.replace("S#", "S "), DRAWN.replace("# ### #", "##### #")):
        with pytest.raises(icl.UsageError, match="maze"):
            task.encode(bad)


def test_each_head_sees_the_next_cell_on_one_side():
    task = icl.MazeTask(size=4, pool=2, batch_size=2)
    model, batch = icl.Transformer(task.spec, layers=1, width=8, mask=icl.GridMask()), task.batch("train", 0)
    found, places = icl.capture(model, batch, ["0.pattern", "output"]), [divmod(cell, 4) for cell in range(16)]
    steps = ((-1, 0), (0, 1), (1, 0), (0, -1))
    expected = [[[(b[0] - a[0], b[1] - a[1]) == step for b in places] for a in places] for step in steps]
    assert found["0.pattern"][0].tolist() == expected
    assert_close(model(batch), found["output"])

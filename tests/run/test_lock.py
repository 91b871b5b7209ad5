"""A folder's lock, with `flock` and on a file system that lacks it."""

import errno
import fcntl
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from icl_lightning.run import lock
from icl_lightning.run.lock import locked


@pytest.fixture(params=[None, errno.ENOSYS, errno.ENOLCK], ids=["flock", "ENOSYS", "ENOLCK"])
def folder(request, monkeypatch):
    def unsupported(*_):
        raise OSError(request.param, os.strerror(request.param))

    if request.param:
        monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.8)
    Path("run").mkdir()
    return Path("run")


def test_a_second_writer_is_refused_until_the_first_has_left(folder):
    with locked(folder, wait=False), pytest.raises(TimeoutError), locked(folder, wait=False):
        pass
    with locked(folder, wait=False):
        pass
    assert [path.name for path in folder.rglob("*") if path.is_file()] == [lock.LOCK_FILE]


def test_writers_that_wait_take_turns_after_one_that_died(folder):
    with locked(folder, wait=False):
        left = Path(shutil.copytree(folder, "killed"))  # What a job that is killed now leaves behind.
    counter = Path("counter")
    counter.write_text("0")

    def add_one(_):
        with locked(left, wait=True):
            count = int(counter.read_text())
            time.sleep(0.002)
            counter.write_text(str(count + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(20)))
    assert counter.read_text() == "20"


@pytest.mark.slow
def test_a_writer_that_died_does_not_block_one_that_will_not_wait(folder):
    with locked(folder, wait=False):
        left = Path(shutil.copytree(folder, "killed"))
    with locked(left, wait=False), pytest.raises(TimeoutError), locked(left, wait=False):
        pass

import gc
import signal
import sys
from typing import NamedTuple

import pytest
import torch
from forking import stand_in_for_python
from helpers import TINY
from hypothesis import settings
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from icl_lightning.cli.main import main
from icl_lightning.run.fit import fit

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # As in the processes that tests start, so that both round alike.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.


def pytest_collection_finish():
    gc.freeze()  # Keeps the libraries' objects out of every later garbage collection.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session", autouse=True)
def forked_processes():
    """Processes that the tests or the package start are forked from one that has imported torch."""
    with stand_in_for_python() as program, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "executable", program)
        yield


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    """Each test starts in a folder of its own, which holds tiny.yaml."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny.yaml").write_text(TINY)


@pytest.fixture(autouse=True)
def seeded_torch():
    """A model's first weights do not depend on which tests ran before."""
    torch.manual_seed(0)


def save_draft(figure, file, *, savefig=Figure.savefig, **options):
    """Draw the whole figure once, as a small PNG. Its PDF is a blank page."""
    savefig(Figure() if options.get("format") == "pdf" else figure, file, **{**options, "dpi": 30})


@pytest.fixture
def icl(monkeypatch, capsys, request):
    """The command, in this process. An exception that would be a traceback fails the test.

    Figures are drafts without a layout, unless the test is marked `real_figures` or `slow`.
    """
    if not any(map(request.node.get_closest_marker, ("real_figures", "slow"))):
        monkeypatch.setattr(Figure, "savefig", save_draft)
        monkeypatch.setattr(ConstrainedLayoutEngine, "execute", lambda *_: None)

    def run(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["icl", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        result = Result(stop.value.code, *capsys.readouterr())
        assert result.status == status, result.out + result.err
        return result

    return run


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """A finished run of tiny.yaml, which tests only read."""
    folder = tmp_path_factory.mktemp("shared")
    (folder / "tiny.yaml").write_text(TINY)
    return fit(str(folder / "tiny.yaml"), {"checkpoints.keep_every": 4}, out=folder / "run").path


@pytest.fixture
def rng():
    return torch.Generator().manual_seed(0)

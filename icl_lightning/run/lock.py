"""One writer for a folder. The lock does not outlast its holder, even on a file system without `flock`.

filelock does this only from version 3.30, which would replace the one that came with a cluster's torch.
"""

import errno
import fcntl
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from shutil import rmtree
from threading import Event, Thread
from uuid import uuid4

LOCK_FILE, LEASE_FOLDER = ".lock", ".leases"
LEASE_SECONDS = 30


@contextmanager
def locked(folder: Path, wait: bool) -> Iterator[None]:
    """Hold the folder's lock. If another process has it, wait, or else raise BlockingIOError."""
    with (folder / LOCK_FILE).open("ab") as file, ExitStack() as held:
        try:
            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # Closing is not enough while a forked child has the file.
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            held.enter_context(_lease(folder / LEASE_FOLDER, wait))
        yield


@contextmanager
def _lease(folder: Path, wait: bool) -> Iterator[None]:
    """The holder has the only file in the folder, and keeps renaming it. A name that stays is a dead holder's."""
    while not (token := _claim(folder)):
        seen, deadline = set(folder.iterdir()), time.monotonic() + LEASE_SECONDS
        while seen and seen == set(folder.iterdir()) and time.monotonic() < deadline:
            time.sleep(LEASE_SECONDS / 100)
        if not wait and set(folder.iterdir()) - seen:
            raise BlockingIOError
        for stale in seen if time.monotonic() >= deadline else ():
            stale.unlink(missing_ok=True)
    released = Event()

    def renew(token: Path) -> None:
        while not released.wait(LEASE_SECONDS / 10):
            with suppress(OSError):  # A network file system may fail for a moment.
                token = token.rename(folder / uuid4().hex)
        token.unlink(missing_ok=True)

    renewer = Thread(target=renew, args=[token], daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()


def _claim(folder: Path) -> Path | None:
    """Our file in the folder, unless another is there. A rename replaces only an empty folder, and is atomic."""
    name = uuid4().hex
    ours = folder.with_name(f"{folder.name}-{name}")
    ours.mkdir()
    try:
        (ours / name).touch()
        return ours.rename(folder) / name
    except OSError as error:
        rmtree(ours)
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return None

"""One writer for a folder. The lock does not outlast its holder, even on a file system without `flock`."""

import errno
from contextlib import AbstractContextManager
from pathlib import Path

LOCK_FILE, LEASE_FILE = ".lock", ".lease"
LEASE_SECONDS = 29.0


def locked(folder: Path, wait: bool) -> AbstractContextManager[object]:
    """Take the folder's lock until the context ends. If another process has it, wait, or else raise TimeoutError."""
    from filelock import FileLock, SoftFileLease  # Slow to import.

    try:
        # filelock's own fallback is a marker that a job killed on another node would leave for ever.
        return FileLock(folder / LOCK_FILE, fallback_to_soft=False).acquire(blocking=wait)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    # Only by waiting for a lease to run out can we tell that its holder has died.
    lease = SoftFileLease(folder / LEASE_FILE, lease_duration=LEASE_SECONDS)
    return lease.acquire(timeout=-1 if wait else LEASE_SECONDS + 1)

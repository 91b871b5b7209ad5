"""Reading a user's text file, and writing a file so that it is either whole or untouched."""

import os
from collections.abc import Iterable
from pathlib import Path

from icl_lightning.errors import RunFailed, UsageError

__all__ = ["BOM", "read_text", "require_new", "write_atomically"]

BOM = "\N{ZERO WIDTH NO-BREAK SPACE}"


def read_text(path: Path, max_bytes: int) -> str:
    """The text, with any byte-order mark. Bytes that are not UTF-8, as in a label or a comment, pass through."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > max_bytes:
        raise UsageError(f"{path} is larger than the limit of {max_bytes // 2**20} MiB.")
    if b"\0" in content:
        raise UsageError(f"{path} is perhaps a workbook or UTF-16. Save it as CSV UTF-8, or as plain UTF-8 text.")
    return content.decode(errors="surrogateescape")


def require_new(path: Path) -> None:
    """Refuse to overwrite anything, even a link that leads nowhere."""
    if os.path.lexists(path):
        raise UsageError(f"{path} exists already. Choose another file.")


def write_atomically(path: Path, content: str | Iterable[bytes | memoryview]) -> None:
    """Write text, or pieces of bytes, beside `path`, then rename the file over it."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)  # Left by a kill. It could also be a link, in a folder from someone else.
        try:
            with partial.open("xb") as file:
                file.writelines([content.encode()] if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise RunFailed(f"Could not write {path}: {error.strerror}. What was saved before is unchanged.") from error

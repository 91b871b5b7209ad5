"""A sweep's folder, opened as its rows and its runs."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from icl_lightning.config.allow import Allow
from icl_lightning.core.rows import Rows
from icl_lightning.errors import UsageError
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.results import Results
from icl_lightning.run.stored_run import Run, load_run
from icl_lightning.run.sweeps.grids import folder_name


@dataclass(frozen=True, repr=False, kw_only=True)
class SweepResults(Results):
    """The merged rows of a sweep. What `sweep` returns also has a `Summary` over seeds."""

    summary: Any = None

    def runs(self, allow: Allow = ()) -> Iterator[tuple[Mapping[str, str], Run]]:
        """Each finished member with its settings, opened one at a time. `allow` is as in `load_run`."""
        for labels, _ in groupby(self.labels):
            yield labels, load_run(member_folder(self.path, labels).path, allow=allow)


def load_sweep(path: Path | str) -> SweepResults:
    """Open a sweep's folder. It imports nothing of the sweep's own."""
    folder, rows = RunFolder(path), Rows()
    if not folder.record.is_file() or "swept_keys" not in folder.read_record():
        raise UsageError(f"{folder.path} is not the folder of a sweep.")
    for labels, own in groupby(folder.rows(), lambda row: row.coordinates):
        counts = {}
        with suppress(UsageError):  # The tables may have been shared without the members.
            counts = member_folder(folder.path, labels).counts()
        rows += Rows(own, counts)
    return SweepResults(folder.path, Rows(rows))


def member_folder(sweep: Path, labels: Mapping[str, str]) -> RunFolder:
    return RunFolder(sweep / "members" / folder_name(labels))

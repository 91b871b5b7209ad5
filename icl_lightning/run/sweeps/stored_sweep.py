"""A sweep's folder, opened as its rows and its runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from icl_lightning.config.allow import Allow
from icl_lightning.errors import UsageError
from icl_lightning.report.results_file import read_results
from icl_lightning.report.summary import Summary
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.results import Results
from icl_lightning.run.stored_run import Run, load_run
from icl_lightning.run.sweeps.grids import folder_name


class StoredSweep(Results):
    """The merged rows of a sweep."""

    def runs(self, allow: Allow = ()) -> Iterator[tuple[dict[str, str], Run]]:
        """Each finished member with its settings, opened one at a time. `allow` is as in `load_run`."""
        for labels in {tuple(each.items()): each for each in self.labels}.values():
            yield labels, load_run(member_folder(self.path, labels), allow=allow)


@dataclass(frozen=True, repr=False, kw_only=True)
class SweepResults(StoredSweep):
    """What `sweep` returns: also the `summary` over seeds."""

    summary: Summary


def load_sweep(path: Path | str) -> StoredSweep:
    """Open a sweep's folder. It imports nothing of the sweep's own."""
    folder = RunFolder(path)
    if not folder.record.is_file() or "swept_keys" not in folder.read_record():
        raise UsageError(f"{folder.path} is not the folder of a sweep.")
    table = read_results(folder.results)
    return StoredSweep(folder.path, [row for _, row in table], [labels for labels, _ in table])


def member_folder(sweep: Path, labels: dict[str, str]) -> Path:
    return sweep / "members" / folder_name(labels)

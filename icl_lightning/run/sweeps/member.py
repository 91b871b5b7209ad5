"""One run of many. What its folder holds is reused only if a fresh run would give the same numbers."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lightning import Trainer

from icl_lightning.config.allow import users_files
from icl_lightning.config.merge import walk
from icl_lightning.config.read import Config, RecipeSource
from icl_lightning.files import write_atomically
from icl_lightning.report.summary_rows import OK, Outcome
from icl_lightning.run.changes import changed_condition, changed_history
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.isolation import isolated
from icl_lightning.run.processes import Job
from icl_lightning.run.recipe import Recipe, load_recipe
from icl_lightning.run.resume import is_false_start
from icl_lightning.run.sweeps.grids import digest
from icl_lightning.run.trainer import build_trainer

SUPERSEDED = "superseded"
_DIGESTS, _SETTINGS = "member.json", "the settings"


@dataclass(eq=False)
class Member:
    """A job whose folder is inside `owner`. Making one builds no recipe, so a grid can have thousands.

    Attributes:
        source: The recipe's file, with those that it extends.
        modules: The user's modules that were loaded from a file, by name.
        labels: What sets it apart in tables and figures.
        failed: Whether this command ran it, and it gave no results.
    """

    job: Job
    folder: RunFolder
    owner: RunFolder
    source: RecipeSource
    modules: dict[str, Path]
    labels: dict[str, str]
    failed: bool = False

    @property
    def config(self) -> Config:
        """Its recipe as written, with no defaults and no checks."""
        return self.source.override(self.job.overrides).config

    def recipe(self) -> Recipe:
        return load_recipe(str(self.job.recipe), self.job.overrides, self.job.allow)

    @isolated()
    def trainer(self) -> Trainer:
        """What would train it on this machine."""
        return build_trainer(self.recipe())

    def mismatch(self, thorough: bool = False) -> str | None:
        """Why a fresh run could differ from the one in the folder. A folder with another experiment is refused.

        Unless `thorough`, no recipe is built for a run that was started with the same settings.
        """
        if not (folder := self.folder).holds_run:
            return None
        noted = _file_digests(folder.copies())  # The run has also copied files that only a default names.
        with suppress(OSError, ValueError, TypeError):
            noted = json.loads((folder.path / _DIGESTS).read_bytes()) | noted
        present = _file_digests({path: path for path in folder.copies()}) | self._digests()
        changed = [name for name, value in present.items() if noted.get(name) != value]
        if changed and changed[0] != _SETTINGS:
            return f"{changed[0]} has changed"
        if (reason := changed_history(folder)) or not (changed or thorough) or is_false_start(folder):
            return reason
        return changed_condition(folder, self.recipe(), self.trainer().precision)

    def is_done(self) -> bool:
        return not self.mismatch(thorough=True) and self.folder.state() == "finished"

    def prepare(self) -> str | None:
        """Make the folder ready for the job. A run that does not match is moved aside, and the message says why."""
        folder, message = self.folder, None
        self.owner.inside(folder.inside(folder.log))
        if reason := self.mismatch(thorough=True):
            with folder.lock():  # This refuses a run that another process is still training.
                aside = RunFolder.create_numbered(self.owner.inside(self.owner.path / SUPERSEDED), folder.path.name)
            folder.path.rename(aside.path)
            message = f"{self.job.name}: starts afresh, since {reason}. The earlier run is now {aside.path}"
        folder.await_run()
        write_atomically(folder.path / _DIGESTS, json.dumps(self._digests()))
        return message

    def outcome(self) -> Outcome:
        state = "waiting" if self.mismatch() else self.folder.state()
        if state == "finished" and not self.failed:
            return Outcome(self.labels, OK, self.folder.rows(), self.folder.read_record())
        if state in ("finished", "waiting", "running"):  # A process that is killed cannot record how it ended.
            return Outcome(self.labels, "failed" if self.failed else "unfinished")
        return Outcome(self.labels, "unfinished" if state == "stopped" else state)

    def _digests(self) -> dict[str, str]:
        """Of each file that the settings name: data, first weights and the user's code. Then of the settings."""
        text = json.dumps(config := self.config, default=str)
        read = [config.get(key) for key in ("data", "model", "evaluate")]
        files: dict[str, Path | str] = {value: value for _, value in walk(read) if isinstance(value, str)}
        if isinstance(start := config.get("init_from"), str):
            files[start] = RunFolder(start).latest_checkpoint() or start
        named = [name.partition(".")[0] for name in self.job.allow if f'"{name}.' in text]
        return _file_digests(files | users_files(named, self.modules)) | {_SETTINGS: digest(text)}


def _file_digests(paths: Mapping[str, Path | str]) -> dict[str, str]:
    """A path that is no file is left out, so a run stays valid when its data has moved away."""
    found = {}
    for name, text in paths.items():
        with suppress(OSError, RuntimeError):  # Most of a recipe's text is no path.
            if (path := Path(text).expanduser()).is_file():
                with path.open("rb") as file:
                    found[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found

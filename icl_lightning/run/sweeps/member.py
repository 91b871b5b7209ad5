"""One run of many. What its folder holds is reused only if a fresh run would give the same numbers."""

import hashlib
import json
import re
import sys
import sysconfig
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from icl_lightning.config.describe import walk
from icl_lightning.config.read import Config, RecipeSource, flatten
from icl_lightning.errors import UsageError
from icl_lightning.files import write_atomically
from icl_lightning.report.summary_rows import OK, Outcome
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.isolation import isolated
from icl_lightning.run.processes import Job
from icl_lightning.run.recipe import Recipe, load_recipe
from icl_lightning.run.resume import check_changes, is_false_start
from icl_lightning.run.trainer import build_trainer

SUPERSEDED = "superseded"
_DIGESTS, _SETTINGS = "member.json", "the settings"
# Keys of the trainer that cannot change a result.
_HARMLESS = {"enable_progress_bar", "enable_model_summary", "log_every_n_steps", "logger", "profiler", "max_time"}
_LIBRARIES = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]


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
    owner: RunFolder
    source: RecipeSource
    modules: dict[str, Path]
    labels: dict[str, str] = field(default_factory=dict)
    failed: bool = False

    @cached_property
    def folder(self) -> RunFolder:
        return RunFolder(self.job.folder)

    @property
    def config(self) -> Config:
        """Its recipe as written, with no defaults and no checks."""
        return self.source.override(self.job.overrides).config

    def recipe(self) -> Recipe:
        return load_recipe(str(self.job.recipe), self.job.overrides, self.job.allow)

    def mismatch(self, thorough: bool = False) -> str | None:
        """Why a fresh run could differ from the one in the folder. A folder with another experiment is refused.

        Unless `thorough`, no recipe is built for a run that was started with the same settings.
        """
        if not (folder := self.folder).holds_run:
            return None
        # A run's own copies say what it read, even if no sweep started it.
        copies = {file.name: file for file in folder.path.glob("*.py")} | folder.copies()
        noted = _file_digests(copies)
        with suppress(OSError, ValueError, TypeError):
            noted = json.loads((folder.path / _DIGESTS).read_bytes()) | noted
        present = _file_digests({path: path for path in folder.copies()}) | self._digests()
        changed = [name for name, value in present.items() if noted.get(name) != value]
        if files := [name for name in changed if name != _SETTINGS]:
            return f"{files[0]} has changed"
        stretches = folder.read_record()["training"]
        if len({(each["max_steps"], each["precision"]) for each in stretches}) > 1:
            return "it was continued with other steps or in another precision"
        if any(each["versions"]["icl-lightning"] != version("icl-lightning") for each in stretches):
            return "another release of icl-lightning trained it"
        return self._changed_setting() if (changed or thorough) and not is_false_start(folder) else None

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
        write_atomically(folder.path / _DIGESTS, json.dumps(self._digests(), indent=2))
        return message

    def outcome(self) -> Outcome:
        state = "waiting" if self.mismatch() else self.folder.status().state
        if state == "finished" and not self.failed:
            return Outcome(self.labels, OK, self.folder.rows(), self.folder.read_record())
        if state in ("finished", "waiting", "running"):  # A process that is killed cannot record how it ended.
            return Outcome(self.labels, "failed" if self.failed else "unfinished")
        return Outcome(self.labels, "unfinished" if state == "stopped" else state)

    def _digests(self) -> dict[str, str]:
        """Of the settings, and of each file that they name: data, first weights, and the user's code."""
        text = json.dumps(config := self.config, default=str)
        read = {key: config.get(key) for key in ("data", "model", "evaluate", "init_from")}
        files: dict[str, Path | str] = {value: value for _, value in walk(read) if isinstance(value, str)}
        if isinstance(start := read["init_from"], str):
            files[start] = RunFolder(start).latest_checkpoint() or start
        named = [name.partition(".")[0] for name in self.job.allow if f'"{name}.' in text]
        return {_SETTINGS: digest(text), **_file_digests(files | _source_files(named, self.modules))}

    def _changed_setting(self) -> str | None:
        recipe, folder = self.recipe(), self.folder
        stored = recipe.reread(folder.recipe)
        check_changes(folder, stored, recipe, repeats_recipe=True)
        before, after = (
            flatten({**each.data["trainer"], "compile": each.data["compile"]}) for each in (stored, recipe)
        )
        is_named = before.pop("precision", None), after.pop("precision", None)
        with isolated():
            after["precision"] = build_trainer(recipe).precision
        before["precision"] = ran_in = folder.read_record()["training"][-1]["precision"]
        if ran_in != after["precision"] and not any(is_named):
            raise UsageError(
                f"{folder.path} ran in {ran_in}, but this machine would choose {after['precision']}. "
                f"To keep that run, add --trainer.precision={ran_in}."
            )
        for key in before | after:
            if key.partition(".")[0] not in _HARMLESS and before.get(key) != after.get(key):
                return f"{key} was {before.get(key)}, and is now {after.get(key)}"
        return None


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _file_digests(paths: Mapping[str, Path | str]) -> dict[str, str]:
    """A path that is no file is left out, so a run stays valid when its data has moved away."""
    found = {}
    for name, text in paths.items():
        with suppress(OSError, RuntimeError):  # Most of a recipe's text is no path.
            if (path := Path(text).expanduser()).is_file():
                with path.open("rb") as file:
                    found[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def _source_files(names: list[str], loaded: dict[str, Path]) -> dict[str, Path]:
    """Every file of these modules or packages, and of those that they import, other than installed libraries."""
    found, seen = {}, {*names, "icl_lightning"}
    roots = [root for name in names for root in _roots(name, loaded)]
    for root in roots:  # The list grows as imports are found.
        for file in sorted(root.rglob("*.py")) if root.is_dir() else [root]:
            found[file.relative_to(root.parent).as_posix()] = file
            lines = re.findall(r"(?m)^\s*(?:from (\w+)|import (.+))", file.read_text(errors="replace"))
            imported = set(re.findall(r"(?:^|,)\s*(\w+)", ",".join(map("".join, lines)))) - seen
            seen |= imported
            theirs = (each for name in imported for each in _roots(name, loaded))
            roots += [each for each in theirs if not any(map(each.is_relative_to, _LIBRARIES))]
    return found


def _roots(name: str, loaded: dict[str, Path]) -> list[Path]:
    """A module's file, or a package's folders."""
    if name in loaded:
        return [loaded[name]]
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else find_spec(name)
    paths = spec.submodule_search_locations or [spec.origin] * spec.has_location if spec else []
    return [Path(path) for path in paths]

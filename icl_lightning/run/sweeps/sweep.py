"""A sweep: many runs of one recipe, each in a process of its own, and their merged results."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from icl_lightning.config.allow import Allow
from icl_lightning.config.merge import flatten
from icl_lightning.config.read import Config, Overrides, read_recipe, shipped_recipes
from icl_lightning.core.evaluation import directions
from icl_lightning.core.rows import Row, Rows
from icl_lightning.errors import RunFailed, UsageError, check_range
from icl_lightning.report.summary import FILES, Summary
from icl_lightning.report.summary_rows import COSTS, OK, Outcome, summarize
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.processes import Job, run_jobs, share_machine
from icl_lightning.run.recipe import Recipe, load_recipe, portable
from icl_lightning.run.results import save_results
from icl_lightning.run.sweeps.grids import as_labels, checked_grid, combinations, digest
from icl_lightning.run.sweeps.member import SUPERSEDED, Member
from icl_lightning.run.sweeps.stored_sweep import SweepResults, member_folder

Progress = Callable[[str], None]


def sweep(
    recipe: str | Path,
    grid: Mapping[str, Iterable[Any]],
    overrides: Overrides | None = None,
    *,
    out: Path | str | None = None,
    index: int | None = None,
    jobs: int | None = None,
    allow: Allow = (),
    progress: Progress = print,
) -> SweepResults:
    """Run every combination of the grid's values, and merge the results. The same call finishes an interrupted sweep.

    Args:
        recipe: A shipped recipe's name, or a file.
        grid: Dotted keys and their values, such as `{"seed": [0, 1, 2]}`.
        overrides: Settings for every member.
        out: The sweep's folder. By default, under runs/.
        index: Run only this member, counted from 0, as in an array job.
        jobs: Members at once. By default, one for each core or GPU.
        allow: Modules that the recipe may import.
        progress: Gets a line as each member ends.
    """
    folder = RunFolder(out or f"runs/{read_recipe(recipe).name}-sweep")
    values, settings = checked_grid(portable(grid)), portable(overrides)
    runs = chosen(combinations(values), index)
    first = [*settings, *runs[0].items()]
    whole = Sweep(str(recipe), load_recipe(recipe, first, allow), settings, folder, sorted(values))
    for key in values if index is None else ():  # Every value's type is checked before anything runs.
        for value in values[key][1:]:
            load_recipe(recipe, [*first, (key, value)], allow).trainer_arguments()
    for run in combinations(values):
        whole.add(run, as_labels(run))
    if failed := run_sweeps([whole], index, jobs, progress):
        raise RunFailed(f"{len(failed)} of {len(runs)} members failed. The others are merged in {whole.merged.path}.")
    return whole.merged


def chosen(items: Sequence[Any], index: int | None) -> Sequence[Any]:
    """All of them, or the one that `--index` names."""
    if index is None:
        return items
    return [items[check_range("--index", index, 0, len(items) - 1)]]


class Sweep:
    """The members of one recipe in one folder. `recipe` stands for all of them, and `keys` name what is swept."""

    merged: SweepResults

    def __init__(self, name: str, recipe: Recipe, settings: list[Any], folder: RunFolder, keys: list[str]) -> None:
        self.name, self.recipe, self.settings, self.folder, self.keys = name, recipe, settings, folder, keys
        self.source, self.task = read_recipe(name), recipe.task()
        self.trained_to = None if any(key.startswith("data") for key in keys) else self.task.trained_to
        self.members: list[Member] = []

    def add(self, settings: Config, labels: dict[str, str], prefix: str = "") -> None:
        """One more member. `labels` name it in tables, and `prefix` tells it from those of other sweeps."""
        folder, imports = member_folder(self.folder.path, labels), self.recipe.imports
        overrides = [*self.settings, *settings.items()]
        job = Job(prefix + folder.path.name, self.name, folder.path, overrides, imports.names, folder.log)
        self.members.append(Member(job, folder, self.folder, self.source, imports.files, labels))

    def outcomes(self) -> list[Outcome]:
        return [member.outcome() for member in self.members]

    def summarize(self, outcomes: Sequence[Outcome], guesses: Sequence[Row] = ()) -> pd.DataFrame:
        claimed = {(claim.evaluation, claim.metric, claim.x): None for claim in self.recipe.expectations}
        better = directions(self.task)
        table = summarize(outcomes, list(claimed), guesses, self.trained_to, list(filter(better.get, better)))
        name = self.name if self.name in shipped_recipes() else self.source.name
        return table.assign(recipe=name, axis=self.task.axis, higher_is_better=table.metric.map(better))

    def merge(self, has_failed: bool) -> None:
        """Write the results, the figures and the summary of all that has finished."""
        with self.folder.lock(wait=True):  # The members of an array job end at any time.
            outcomes = self.outcomes()
            table, rows = self.summarize(outcomes), Rows(row.at(**run.labels) for run in outcomes for row in run.rows)
            folder = folder_for_tables(self.folder, outcomes, has_failed)
            costs = {str(run.labels): {key: run.record.get(key) for key in COSTS} for run in outcomes}
            folder.update_record(costs=costs)
            (summary := Summary(folder.path, table)).save()
            if rows:
                save_results(rows, self.task.axis, folder)
        self.merged = SweepResults(folder.path, rows, summary=summary)


def run_sweeps(
    sweeps: Sequence[Sweep], index: int | None, at_once: int | None, progress: Progress, root: RunFolder | None = None
) -> list[str]:
    """Run the unfinished members, or the one at `index`, merge their sweeps, and return the jobs that failed.

    `root` is a folder for tables of all the sweeps.
    """
    everyone = [member for whole in sweeps for member in whole.members]
    members = chosen(everyone, index)
    groups = _share_machine(members, at_once)
    if root:
        claim(root, ["recipe"])
    for whole in sweeps:
        claim(whole.folder, whole.keys, whole.task.axis, whole.trained_to)
    for member in everyone:
        member.mismatch()  # Refuses a folder in which another job runs another experiment.
    left = {member for member in members if not member.is_done()}
    progress(f"{len(left)} of {len(members)} members left to run, {max(len(slots) for _, slots in groups)} at a time")
    has_failed = True  # Until the last member has ended, since a signal or an error may come first.
    try:
        for group, slots in groups:
            _run([member for member in group if member in left], slots, progress)
        for member in members:
            if not member.failed and (reason := member.mismatch()):
                member.failed = True
                progress(f"{member.job.name}: FAILED, since {reason} after it started. Repeat the command.")
        has_failed = any(member.failed for member in members)
    finally:
        for whole in sweeps:
            if index is None or members[0] in whole.members:
                whole.merge(has_failed)
    return [member.job.name for member in members if member.failed]


def _share_machine(members: Sequence[Member], at_once: int | None) -> list[tuple[list[Member], list[dict[str, str]]]]:
    """The members that need the same devices, with their slots. The groups run one after another.

    Finished members count too, so that a resumed one gets the same threads, and so rounds the same way.
    """
    check_range("--jobs", at_once, 1)
    groups, shared = defaultdict(list), []
    for member in members:
        config = flatten(member.config)
        groups[str(config.get("trainer.devices")), config.get("trainer.accelerator")].append(member)
    for (devices, _), group in groups.items():
        trainer = group[0].trainer()
        slots = share_machine(len(group), at_once, trainer.num_devices, trainer.strategy.root_device.type == "cuda")
        if "[" in devices or "," in devices:  # The recipe names its GPUs, so their numbers must stay as they are.
            slots = [{}] * min(len(group), at_once or 1)
        shared.append((group, slots))
    return shared


def _run(members: Sequence[Member], slots: Sequence[dict[str, str]], progress: Progress) -> None:
    def jobs() -> Iterator[Job]:
        for member in members:  # Each is prepared just before it starts, since the user may edit files meanwhile.
            if message := member.prepare():
                progress(message)
            yield member.job

    by_name = {member.job.name: member for member in members}
    for job, status in run_jobs(jobs(), slots):
        by_name[job.name].failed = bool(status)
        progress(f"{job.name}: " + (f"FAILED with status {status}. See {job.log or 'above'}" if status else "finished"))


def claim(folder: RunFolder, keys: list[str], axis: str = "", trained_to: int | None = None) -> None:
    """A sweep may take an unused folder, or its own. Its grid may have grown."""
    if folder.holds_run:
        folder.require_unused()
    with folder.lock(wait=True):
        if not folder.record.exists():
            folder.require_unused()
            if theirs := [name for name in FILES if (folder.path / name).exists()]:
                raise UsageError(f"{folder.path} holds a {theirs[0]} that icl did not write. Move it away.")
            folder.write_record(axis, trained_to=trained_to, swept_keys=keys)
        if (found := folder.read_record().get("swept_keys")) != keys:
            raise UsageError(f"{folder.path} holds a sweep over {found}. Choose another folder.")


def folder_for_tables(folder: RunFolder, outcomes: Sequence[Outcome], has_failed: bool) -> RunFolder:
    """Where the tables and figures of these outcomes go. The caller holds the folder's lock.

    A command that has failed leaves good tables alone, and gets a new folder beside them. Otherwise, tables that
    show a run which the new ones lack are moved aside.
    """
    record = folder.read_record()
    tables = [path for name in (*FILES, "results.csv", "figures") if (path := folder.path / name).exists()]
    merged = [digest(repr((run.labels, run.rows))) for run in outcomes if run.rows]
    loses_a_run = not set(record.get("merged", ["unknown"])) <= set(merged)
    if tables and has_failed and (loses_a_run or record.get("complete")):
        folder = RunFolder.create_numbered(folder.path, "incomplete")
    elif tables and loses_a_run:
        aside = RunFolder.create_numbered(folder.inside(folder.path / SUPERSEDED), "tables")
        aside.write_record(**record)
        for path in tables:
            path.rename(aside.path / path.name)
    record |= {"merged": merged, "complete": all(run.status == OK for run in outcomes)}
    folder.write_record(**record)
    return folder

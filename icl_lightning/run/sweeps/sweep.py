"""Many runs, each in a process of its own: the mechanism under `sweep`, `reproduce` and `compare`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from icl_lightning.config.read import Config, Overrides, flatten, read_recipe, shipped_recipes
from icl_lightning.core.evaluation import directions
from icl_lightning.core.rows import Row
from icl_lightning.errors import RunFailed, UsageError, check_range
from icl_lightning.report.summary import FILES, Summary
from icl_lightning.report.summary_rows import OK, Outcome, SummaryRow, grouped, summarize
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.isolation import isolated
from icl_lightning.run.processes import Job, run_jobs, share_machine
from icl_lightning.run.recipe import Recipe, load_recipe, portable
from icl_lightning.run.results import Verdict, judge, save_results
from icl_lightning.run.sweeps.grids import MAX_MEMBERS, as_labels, checked_grid, combinations
from icl_lightning.run.sweeps.member import SUPERSEDED, Member, digest
from icl_lightning.run.sweeps.stored_sweep import SweepResults, member_folder
from icl_lightning.run.trainer import build_trainer

Progress = Callable[[str], None]


def sweep(
    recipe: str | Path,
    grid: Mapping[str, Iterable[Any]],
    overrides: Overrides | None = None,
    *,
    out: Path | str | None = None,
    index: int | None = None,
    jobs: int | None = None,
    allow: Sequence[str] = (),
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
    folder = RunFolder(out or Path("runs") / f"{read_recipe(recipe).name}-sweep")
    values, settings = checked_grid(portable(grid)), portable(overrides)
    runs = combinations(values)
    first = [*settings, *chosen(runs, index)[0].items()]
    whole = Sweep(str(recipe), load_recipe(recipe, first, allow), settings, folder, sorted(values))
    for key, each in values.items() if index is None else ():  # Every value's type is checked before anything runs.
        for value in each[1:]:
            load_recipe(recipe, [*settings, *{**runs[0], key: value}.items()], allow).trainer_arguments()
    for run in runs:
        whole.add(run, as_labels(run))
    if failed := run_sweeps([whole], index, jobs, progress):
        count = len(chosen(runs, index))
        raise RunFailed(f"{len(failed)} of {count} members failed. The others are merged in {whole.merged.path}.")
    return whole.merged


def reproduce(
    recipes: Sequence[str | Path] | str | Path = (),
    overrides: Overrides | None = None,
    *,
    seeds: int = 1,
    out: Path | str | None = None,
    jobs: int | None = None,
    allow: Sequence[str] = (),
    progress: Progress = print,
) -> dict[str, dict[int, list[Verdict]]]:
    """Run recipes from scratch, and return each one's verdicts by seed. A run that fails meets no bound.

    Args:
        recipes: Names or files. By default, every shipped recipe but the `*-paper` ones.
        overrides: Settings for every recipe.
        seeds: How many seeds to run, counted up from the recipe's own. They run side by side.
        out: Holds the runs, and lets them continue. By default, under runs/.
        jobs: Seeds at once. By default, one for each core or GPU.
        allow: Modules that the recipes may import.
        progress: Gets a line as each run ends.
    """
    check_range("--seeds", seeds, 1, MAX_MEMBERS)
    settings = portable(overrides)
    loaded = load_recipes(
        recipes or [name for name in shipped_recipes() if not name.endswith("-paper")], settings, allow
    )
    for name, recipe in loaded.items():
        if not recipe.expectations:
            raise UsageError(f"{name} has no `expect`, so there is nothing to reproduce. Use icl fit.")
    slots = {name: _slots(recipe, seeds, jobs) for name, recipe in loaded.items()}
    root = RunFolder(out) if out else RunFolder.create_numbered(Path("runs"), "reproduce")
    verdicts = {}
    for name, recipe in loaded.items():
        source, members = read_recipe(name), {}
        for seed in range(recipe.seed, recipe.seed + seeds):
            folder = RunFolder(root.path / (recipe.source.name + (f"-seed-{seed}" if seed != recipe.seed else "")))
            log = folder.log if seeds > 1 else None
            job = Job(f"{name}, seed {seed}", name, folder.path, [*settings, ("seed", seed)], recipe.imports.names, log)
            members[seed] = Member(job, root, source, recipe.imports.files)
        _run(_unfinished(members.values()), slots[name], progress)
        _fail_if_edited(members.values(), progress)
        verdicts[name] = {seed: judge(recipe.expectations, each.outcome().rows) for seed, each in members.items()}
    return verdicts


def load_recipes(
    names: Sequence[str | Path] | str | Path, overrides: Overrides, allow: Sequence[str]
) -> dict[str, Recipe]:
    """Recipes that will each have a folder under one root."""
    loaded: dict[str, Recipe] = {}
    for name in [names] if isinstance(names, str | Path) else names:
        recipe = load_recipe(name, overrides, allow)
        if any(each.source.name == recipe.source.name for each in loaded.values()):
            raise UsageError(f"Two recipes would share the folder '{recipe.source.name}'. Rename one.")
        loaded[str(name)] = recipe
    return loaded


def chosen(items: Sequence[Any], index: int | None) -> Sequence[Any]:
    """All of them, or the one that `--index` names."""
    if index is None:
        return items
    check_range("--index", index, 0, len(items) - 1)
    return [items[index]]


class Sweep:
    """The members of one recipe in one folder. `recipe` stands for all of them, and `keys` name what is swept."""

    merged: SweepResults

    def __init__(self, name: str, recipe: Recipe, settings: list[Any], folder: RunFolder, keys: list[str]) -> None:
        self.name, self.recipe, self.settings, self.folder, self.keys = name, recipe, settings, folder, keys
        self.source, self.task = read_recipe(name), recipe.task()
        self.members: list[Member] = []

    def add(self, settings: Config, labels: dict[str, str], prefix: str = "") -> None:
        path, imports = member_folder(self.folder.path, labels), self.recipe.imports
        overrides = [*self.settings, *settings.items()]
        job = Job(prefix + path.name, self.name, path, overrides, imports.names, path / "log.txt")
        self.members.append(Member(job, self.folder, self.source, imports.files, labels))

    def summarize(self, outcomes: Sequence[Outcome], chance: Sequence[Row] = ()) -> list[SummaryRow]:
        claimed = dict.fromkeys((each.evaluation, each.metric, each.x) for each in self.recipe.expectations)
        name = self.name if self.name in shipped_recipes() else self.recipe.source.name
        rows = summarize(name, self.task.axis, outcomes, list(claimed), chance)
        better = directions(self.task)
        return [row._replace(higher_is_better=better.get(row.metric)) for row in rows]

    def merge(self, has_failed: bool) -> None:
        """Write the results, the figures and the summary of all that has finished."""
        with self.folder.lock(wait=True):  # The members of an array job end at any time.
            outcomes = [each.outcome() for each in self.members]
            rows, table = self.summarize(outcomes), [(each.labels, row) for each in outcomes for row in each.rows]
            folder = folder_for_tables(self.folder, outcomes, has_failed)
            (summary := Summary(folder.path, rows)).save()
            if table:
                save_results(table, self.task.axis, folder)
        self.merged = SweepResults(folder.path, [row for _, row in table], [each for each, _ in table], summary=summary)


def run_sweeps(
    sweeps: Sequence[Sweep], index: int | None, at_once: int | None, progress: Progress, root: RunFolder | None = None
) -> list[str]:
    """Run the unfinished members, or the one at `index`, merge their sweeps, and return the jobs that failed.

    `root` is the folder that holds several sweeps.
    """
    everyone = [member for each in sweeps for member in each.members]
    members = chosen(everyone, index)
    # Members that need different shares of the machine run one group after another. A group's finished members count
    # too, so that a resumed one gets the same threads, and so rounds the same way.
    groups = list(grouped(members, _devices).values())
    slots = [_slots(group[0].recipe(), len(group), at_once) for group in groups]
    if root:
        _claim(root, "", None, ["recipe"])
    for each in sweeps:
        changes_task = any(key.startswith("data") for key in each.keys)
        _claim(each.folder, each.task.axis, None if changes_task else each.task.trained_to, each.keys)
    for member in everyone if index is not None else ():
        member.mismatch()  # Refuses a folder in which another job runs another experiment.
    left = [_unfinished(group) for group in groups]
    progress(f"{sum(map(len, left))} of {len(members)} members left to run, {max(map(len, slots))} at a time")
    has_failed = True  # Until the last member has ended, since a signal or an error may come first.
    try:
        for group, its_slots in zip(left, slots, strict=True):
            _run(group, its_slots, progress)
        _fail_if_edited(members, progress)
        has_failed = any(member.failed for member in members)
    finally:
        for each in sweeps:
            if index is None or members[0] in each.members:
                each.merge(has_failed)
    return [member.job.name for member in members if member.failed]


def folder_for_tables(folder: RunFolder, outcomes: Sequence[Outcome], has_failed: bool) -> RunFolder:
    """Where the tables and figures of these outcomes go. The caller holds the folder's lock.

    A command that has failed leaves good tables alone, and gets a new folder beside them. Otherwise, tables that
    show a run which the new ones lack are moved aside.
    """
    record = folder.read_record()
    tables = [path for name in (*FILES, "results.csv", "figures") if (path := folder.path / name).exists()]
    merged = [digest(repr((each.labels, each.rows))) for each in outcomes if each.rows]
    loses_a_run = not set(record.get("merged", ["unknown"])) <= set(merged)
    if tables and has_failed and (loses_a_run or record.get("complete")):
        folder = RunFolder.create_numbered(folder.path, "incomplete")
    elif tables and loses_a_run:
        aside = RunFolder.create_numbered(folder.inside(folder.path / SUPERSEDED), "tables")
        aside.write_record(**record)
        for path in tables:
            path.rename(aside.path / path.name)
    record |= {"merged": merged, "complete": all(each.status == OK for each in outcomes)}
    folder.write_record(**record)
    return folder


def _claim(folder: RunFolder, axis: str, trained_to: int | None, keys: list[str]) -> None:
    """A sweep may take an unused folder, or its own. Its grid may have grown."""
    if folder.holds_run:
        folder.require_unused()
    with folder.lock(wait=True):
        if not folder.record.exists():
            folder.require_unused()
            if theirs := next((name for name in FILES if (folder.path / name).exists()), None):
                raise UsageError(f"{folder.path} holds a {theirs} that icl did not write. Move it away.")
            folder.write_record(axis, trained_to=trained_to, swept_keys=keys)
        if (found := folder.read_record().get("swept_keys")) != keys:
            raise UsageError(f"{folder.path} holds a sweep over {found}. Choose another folder.")


def _devices(member: Member) -> str:
    config = flatten(member.config)
    return repr([config.get("trainer.devices"), config.get("trainer.accelerator")])


def _slots(recipe: Recipe, runs: int, at_once: int | None) -> list[dict[str, str]]:
    if at_once is not None:
        check_range("--jobs", at_once, 1)
    with isolated():
        trainer = build_trainer(recipe)
    if isinstance(named := recipe.config["trainer"].get("devices"), list) or "," in str(named):
        return [{}] * min(runs, at_once or 1)  # The recipe names its GPUs, so their numbers must stay as they are.
    return share_machine(runs, at_once, trainer.num_devices, trainer.strategy.root_device.type == "cuda")


def _unfinished(members: Iterable[Member]) -> list[Member]:
    return [each for each in members if each.mismatch(thorough=True) or each.folder.status().state != "finished"]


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


def _fail_if_edited(members: Iterable[Member], progress: Progress) -> None:
    for member in members:
        if not member.failed and (reason := member.mismatch()):
            member.failed = True
            progress(f"{member.job.name}: FAILED, since {reason} after it started. Repeat the command.")

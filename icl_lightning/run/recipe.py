"""The keys of a recipe, and the objects that a resolved recipe describes."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from math import log10
from pathlib import Path
from typing import Any, Literal

from lightning import Trainer
from lightning.fabric.loggers import Logger

from icl_lightning.config.allow import Allow, Imports
from icl_lightning.config.build import Instantiator
from icl_lightning.config.describe import describe
from icl_lightning.config.hints import FreeText
from icl_lightning.config.merge import Config, flatten, merge, texts
from icl_lightning.config.migrate import FORMAT
from icl_lightning.config.read import Overrides, Pairs, RecipeSource, pairs, read_recipe
from icl_lightning.config.yaml_text import format_yaml
from icl_lightning.core.contracts import Solver, Spec
from icl_lightning.core.model import Model
from icl_lightning.core.randomness import seeded
from icl_lightning.core.rows import MODEL
from icl_lightning.core.task import MAX_EXAMPLES, MAX_SEED, Task
from icl_lightning.errors import UsageError, blaming, check_range
from icl_lightning.run import live

RecipeLike = str | Path | Mapping[str, Any]
"""A shipped recipe's name, a file, or a recipe's keys and values."""
Copies = dict[str, Path]
"""A run's copies of its task's files, by the path that the recipe gives."""

MAX_STEPS = 2**31 - 1
_RESERVED = ("data.seed", "model.spec")  # The recipe passes these by itself.
_NAME = re.compile(r"\w[\w -]{0,63}")
# results.csv would not give back a name with spaces around it, or one that starts like a formula.
_SOLVER_NAME = re.compile(r"[^\s=+@-].{0,63}(?<!\s)")


@dataclass(kw_only=True)
class Evaluation:
    """One named test of the trained model.

    Args:
        examples: Unseen examples to score. Null scores all of a file, and is the default wherever one is tested.
        solvers: Reference solvers by name, scored on the same examples. Null removes an inherited one.
        data: Changes to the task, such as `{points: 21}`.
        model: Changes to the model that its weights can follow, such as another mask.
        shifts: Repeat the evaluation under these of the task's named shifts, or under `all`.
        track: Metrics to log during training too, on the validation split of this evaluation's task, or its pool.
        split: `pool` scores examples that training draws from, if the task has a finite pool.
        step: Score the checkpoint that is kept at this step, and not the last.
        samples: Also sample so many answers to each query, for pass@k and the majority's answer.
        temperature: That of those samples.
    """

    examples: int | None = 1280
    solvers: dict[str, Solver | None] = field(default_factory=dict)
    data: Config = field(default_factory=dict)
    model: Config = field(default_factory=dict)
    shifts: Literal["all"] | list[str] = field(default_factory=list)
    track: list[str] = field(default_factory=list)
    split: Literal["test", "pool"] = "test"
    step: int | None = None
    samples: int = 1
    temperature: float = 1.0


@dataclass(kw_only=True)
class CheckpointSchedule:
    """When to save, in optimiser steps.

    Args:
        every: Steps from one save of `last.ckpt` to the next.
        keep_every: Also keep a checkpoint at every multiple of this step. 0 keeps none.
        keep_per_decade: Also keep so many for each tenfold rise in the step: 3 keeps 0, 1, 2, 5, 10, 22, 46, 100...
    """

    every: int = 500
    keep_every: int = 0
    keep_per_decade: int = 0

    def __post_init__(self) -> None:
        check_range("checkpoints.every", self.every, 1)
        check_range("checkpoints.keep_every", self.keep_every, 0)
        check_range("checkpoints.keep_per_decade", self.keep_per_decade, 0, 1000)

    def keeps(self, step: int) -> bool:
        """Whether the checkpoint after `step` steps is kept."""
        if self.keep_every and step % self.keep_every == 0:
            return True
        if not self.keep_per_decade:
            return False
        return step == 0 or step == round(10 ** (round(self.keep_per_decade * log10(step)) / self.keep_per_decade))


@dataclass(kw_only=True)
class Expectation:
    """Bounds on one row of `results.csv`.

    Args:
        metric: The row's metric.
        evaluation: The row's evaluation.
        predictor: The row's predictor.
        x: The row's place on the axis, or null for a single number.
        relative_to: Another predictor. The bounds are then on the value divided by that one's.
        at_least: The lowest value that passes.
        at_most: The highest value that passes.
        source: Where the bound comes from.
    """

    metric: str
    evaluation: str = "standard"
    predictor: str = MODEL
    x: int | None = None
    relative_to: str | None = None
    at_least: float | None = None
    at_most: float | None = None
    source: FreeText = ""

    def __post_init__(self) -> None:
        if self.at_least is None and self.at_most is None:
            raise UsageError(f"expect: the entry for '{self.metric}' needs at_least or at_most.")


@dataclass(kw_only=True)
class RecipeKeys:
    """The keys of a recipe.

    Args:
        format: The version of the recipe format.
        description: One line, shown by `icl recipes`.
        cost: What a run takes, shown by `icl recipes`.
        seed: Seeds the first weights and the training stream.
        data: The task.
        model: The model.
        init_from: A run folder, a checkpoint or `pretrained:NAME`, whose weights training starts from.
        compile: Whether to use `torch.compile`. With `auto`, only runs that are long enough to repay it do.
        trainer: Arguments of `lightning.Trainer`. They stay as written, since only `fit` needs them.
        checkpoints: When to save.
        evaluate: Evaluations by name. Null removes an inherited one.
        expect: The bounds that the results should meet.
    """

    format: int = FORMAT
    description: FreeText = ""
    cost: FreeText = ""
    seed: int = 0
    data: Task
    model: Model
    init_from: str | None = None
    compile: bool | Literal["auto"] = "auto"
    trainer: Config
    checkpoints: CheckpointSchedule = field(default_factory=CheckpointSchedule)
    evaluate: dict[str, Evaluation | None] = field(default_factory=dict)
    expect: list[Expectation] = field(default_factory=list)


class Recipe:
    """Settings checked for their types, with every default filled in.

    `config` is plain data. `objects` holds the classes and objects that were given in Python, by the keys that
    `config` names. With `evaluating`, the source's last layer was typed for a trained model.
    """

    def __init__(
        self, source: RecipeSource, imports: Imports, objects: Config, copies: Copies, evaluating: bool = False
    ) -> None:
        self.source, self.imports, self.objects, self.copies = source, imports, objects, copies
        checker = Instantiator(imports, objects, builds=False, reserved=_RESERVED)
        written = source.config | {"trainer": source.config.get("trainer") or {}}
        with source.naming_origins():
            self.config = config = checker.arguments(RecipeKeys, written, "")
            if config["format"] != FORMAT:
                raise UsageError("format says which release a recipe was written for, so no override can change it.")
            self.seed: int = check_range("seed", config["seed"], 0, MAX_SEED)
            self.evaluations = config["evaluate"] = _checked_evaluations(config["evaluate"])
            self._test_files_whole(checker.find(config["data"]["class_path"], (Task,), "data"), evaluating)
            self.checkpoints = CheckpointSchedule(**config["checkpoints"])
            self.expectations = [Expectation(**claim) for claim in config["expect"]]

    def _test_files_whole(self, task: type[Task], evaluating: bool) -> None:
        """Have each test score all of a file that it is given."""
        source = self.source
        typed = source.layers[-1][1] if evaluating else {}
        for name, evaluation in self.evaluations.items():
            for argument, further in task.test_arguments.items() if evaluation["split"] == "test" else ():
                # A number of examples that was set before any file was named is not meant to cut that file short.
                naming = source.layers_setting(f"data.{argument}", f"evaluate.{name}.data.{argument}")
                if naming and source.last_setting(f"evaluate.{name}.examples") < naming[0]:
                    evaluation["examples"] = None
                # A file that is typed for a trained model, or given to the evaluation itself, is all for testing.
                given = typed | flatten({"data": evaluation["data"]})
                if given.get(f"data.{argument}") is not None:
                    unset = {key: value for key, value in further.items() if f"data.{key}" not in given}
                    evaluation["data"] = merge(evaluation["data"], unset)

    @cached_property
    def max_steps(self) -> int:
        """The run's length. If the task has epochs, `max_epochs` counts too, and the first limit ends the run."""
        steps, epochs = map(self.config["trainer"].get, ("max_steps", "max_epochs"))
        if epochs not in (None, -1):
            if (epoch_steps := self.task().steps_per_epoch) is None:
                raise UsageError("trainer.max_epochs cannot act: this task is an endless stream. Set max_steps alone.")
            if type(epochs) is not int or epochs < 1:
                raise UsageError(f"trainer.max_epochs must be a whole number from 1 up, but is {epochs!r}.")
            if steps in (None, -1) or (type(steps) is int and steps > epochs * epoch_steps):
                steps = epochs * epoch_steps
        if type(steps) is not int:
            raise UsageError(f"trainer.max_steps must be a whole number of optimiser steps, but is {steps!r}.")
        return check_range("trainer.max_steps", steps, 1, MAX_STEPS)

    @property
    def data(self) -> Config:
        """The config as it is stored: with no key of a live object."""
        return live.stored(self.config)

    def yaml(self) -> str:
        return format_yaml(self.data)

    def for_evaluation(self, overrides: Overrides | None) -> "Recipe":
        """This recipe with more overrides, for a trained model: changes to `data` reach every evaluation."""
        objects = dict(self.objects)
        changes = live.as_data(overrides, objects)
        source = self.source.override(changes, evaluating=True)
        return Recipe(source, self.imports, objects, _not_named(self.copies, changes), evaluating=bool(changes))

    def reread(self, file: Path, copies: Copies | None = None) -> "Recipe":
        """The recipe that a run has stored, with this one's modules, and its live objects where they fit."""
        source = read_recipe(file.absolute())
        source.config = live.revived(source.config, self.config)
        return Recipe(source, self.imports, self.objects, copies or {})

    def require_portable(self) -> None:
        """Refuse a recipe that another process could not follow."""
        live.require_portable(self.config, self.imports.classes | self.objects)

    def task(self, *changes: Overrides) -> Task:
        """The task, with any changes laid over it in order."""
        task: Task = self._build(self.config["data"], Task, "data", *changes)
        task.seed = self.seed
        own = [evaluation["data"] for evaluation in self.evaluations.values()]
        typed = [pairs(change) for change in changes if change not in own]
        copies = _not_named(self.copies, describe(typed))
        for name in task.file_arguments:
            if copy := copies.get(str(getattr(task, name))):
                setattr(task, name, str(copy))
        return task

    def files_to_copy(self) -> list[str]:
        """The files that training and the evaluations read, if the run has no copy of them yet."""
        changes = (evaluation["data"] for evaluation in self.evaluations.values())
        tasks = [self.task(), *map(self.task, filter(None, changes))]
        paths = {str(path) for task in tasks for name in task.file_arguments if (path := getattr(task, name))}
        return sorted(paths - {*map(str, self.copies.values())})

    def model(self, spec: Spec, changes: Config | None = None) -> Model:
        """The model with its first weights, which depend on the seed alone."""
        with seeded(self.seed):
            return self._build(self.config["model"], Model, "model", changes, spec=spec)

    def solvers(self, evaluation: str) -> dict[str, Solver]:
        """An evaluation's solvers by name."""
        described = self.evaluations.get(evaluation, {}).get("solvers", {})
        task, solvers = described and self.task(), {}
        for name, node in described.items():
            key = f"evaluate.{evaluation}.solvers.{name}"
            solver = self._build(node, Solver, key)
            with blaming(key):
                solvers[name] = solver.fit(task)
        return solvers

    def trainer_arguments(self) -> Config:
        """The arguments of `lightning.Trainer` that the recipe gives. Live callbacks and loggers are not copied."""
        given, maker = dict(self.config["trainer"]), Instantiator(self.imports, self.objects)
        # Trainer's annotation leaves out LitLogger, which has only Fabric's base class.
        logger = maker.convert(given.pop("logger", None), Logger | list[Logger] | bool | None, "trainer.logger")
        return _without_nulls(maker.arguments(Trainer, given, "trainer") | {"logger": logger})

    def _build(self, node: Config, base: type, key: str, *changes: Any, **supplied: Any) -> Any:
        objects = dict(self.objects)
        for overrides in changes:
            node = merge(node, dict(live.as_data(overrides, objects)))
        # Copies, so that training and evaluation never change a live object of the user's.
        objects |= live.copies(node, objects)
        return Instantiator(self.imports, objects, reserved=_RESERVED).convert(node, base, key, **supplied)


def load_recipe(
    recipe: RecipeLike,
    overrides: Overrides | None = None,
    allow: Allow = (),
    *,
    folders: Sequence[Path] = (),
    copies: Copies | None = None,
) -> Recipe:
    """A shipped recipe, a file or a mapping, with overrides laid over it. Modules are sought in `folders` first."""
    objects: Config = {}
    source = read_recipe(dict(live.as_data(recipe, objects)) if isinstance(recipe, Mapping) else recipe)
    changes = live.as_data(overrides, objects)
    imports = Imports(allow, [*folders, *source.folders])
    loaded = Recipe(source.override(changes), imports, objects, _not_named(copies or {}, changes))
    if _inherits_idle_heads(loaded):
        return Recipe(loaded.source.override({"model.heads": 1}), imports, objects, loaded.copies)
    return loaded


def _inherits_idle_heads(recipe: Recipe) -> bool:
    """Whether the heads were set for another mixer than the recipe's, which never reads them and would refuse them."""
    heads, mixer = map(recipe.source.last_setting, ("model.heads", "model.mixer"))
    with suppress(UsageError):  # A model that cannot be built is refused where it is used.
        return 0 <= heads < mixer and "heads" in recipe.model(recipe.task().spec).idle_settings()
    return False


def portable(overrides: Overrides | None) -> Pairs:
    """Overrides as plain data that another process can be given."""
    objects: Config = {}
    changes = live.as_data(overrides, objects)
    for key, value in changes:
        live.require_portable({key: value}, objects)
    return changes


def _not_named(copies: Copies, changes: Any) -> Copies:
    """A user who names a file again means that file as it is now, and not the run's copy."""
    named = texts(changes)
    return {path: copy for path, copy in copies.items() if path not in named}


def _checked_evaluations(evaluations: Config) -> Config:
    """Without the evaluations and solvers that are null. A recipe that names none gets `standard`."""
    kept = _without_nulls(evaluations)
    for name, evaluation in kept.items():
        if not _NAME.fullmatch(name):  # It names files too.
            raise UsageError(f"evaluate: the name '{name}' must be at most 64 letters, digits, spaces, _ or -.")
        check_range(f"evaluate.{name}.examples", evaluation["examples"], 1, MAX_EXAMPLES)
        evaluation["solvers"] = _without_nulls(evaluation["solvers"])
        for solver in evaluation["solvers"]:
            if solver == MODEL:
                raise UsageError(f"evaluate.{name}.solvers: '{MODEL}' is the trained network's name. Choose another.")
            if not (_SOLVER_NAME.fullmatch(solver) and solver.isprintable()):
                raise UsageError(f"evaluate.{name}.solvers: {solver!r} must be one short line that starts with a word.")
    return kept or {"standard": asdict(Evaluation())}


def _without_nulls(mapping: Config) -> Config:
    return {key: value for key, value in mapping.items() if value is not None}

from collections.abc import Callable
from enum import Enum
from pathlib import Path

import pytest
import torch
from helpers import TINY
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

import icl_lightning
from icl_lightning import CausalMask, UsageError
from icl_lightning.config.describe import UNRECORDED, describe
from icl_lightning.config.merge import flatten
from icl_lightning.config.read import parse_flags, shipped_recipes
from icl_lightning.config.yaml_text import format_yaml, parse_yaml
from icl_lightning.core.rows import Row
from icl_lightning.run.evaluations import dry_run_training
from icl_lightning.run.recipe import Expectation, load_recipe
from icl_lightning.run.results import judge


def settings(*flags, recipe="tiny.yaml"):
    return flatten(load_recipe(recipe, parse_flags(flags)).config)


QUICK = {"regression/linear", "length/copy", "length/copy-paper", "algebra/groups-card", "completion/centralized"}


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in shipped_recipes()]
)
def test_a_shipped_recipe_passes_a_dry_run_and_its_resolved_form_resolves_to_itself(name):
    recipe = small = load_recipe(name)
    if name.endswith("-paper") and "width" in recipe.config["model"]["init_args"]:  # Too slow at its own size.
        with torch.device("meta"):
            recipe.model(recipe.task().spec)
        shorter = ["--data.facts=20"] if name.startswith("algebra/") else []
        small = load_recipe(name, parse_flags(["--model.width=16", "--model.layers=1", "--model.heads=1", *shorter]))
    dry_run_training(small, small.task(), small.model(small.task().spec))
    assert UNRECORDED not in str(describe([small.task(), small.model(small.task().spec)]))  # As a checkpoint has them.
    Path("resolved.yaml").write_text(recipe.yaml())
    assert load_recipe("resolved.yaml").config == recipe.config
    assert all(expected.source for expected in recipe.expectations) and recipe.expectations and recipe.config["cost"]


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        (["--model.layers=5"], "model.layers", 5),
        (["--model.layers", "5"], "model.layers", 5),
        (["--model.init_args.layers=5"], "model.layers", 5),
        (["--model.optimizer.lr=1e-3"], "model.optimizer.lr", 0.001),
        (["--model.optimizer.lr=2", "--model.optimizer.init_args.momentum=0"], "model.optimizer.lr", 2),
        (["--model.optimizer=AdamW", "--model.optimizer.lr=2"], "model.optimizer", "icl_lightning.AdamW"),
        (["--model.optimizer.lr=2", "--model.optimizer=AdamW"], "model.optimizer.lr", 2),
        (["--model.optimizer=AdamW"], "model.optimizer.lr", 0.001),
        (["--model.optimizer={class_path: AdamW, lr: 2}"], "model.optimizer.betas", [0.9, 0.999]),
        (["--model.mask=WindowMask", "--model.mask.size=3"], "model.mask.size", 3),
        (["--model=icl_lightning.Transformer"], "model.layers", 2),
        (["--data.curriculum.start.dims=2"], "data.curriculum.start.points", 3),
        (["--data.curriculum=null"], "data.curriculum", None),
        (["--trainer.max_steps=5e5"], "trainer.max_steps", 500_000),
        (["--model.mixer={class_path: DeltaRule}", "--model.mixer=lstm"], "model.mixer", "lstm"),
        (["--model.mixer=lstm", "--model.mixer+=delta"], "model.mixer", ["lstm", "delta"]),
        (["--seed=010"], "seed", 10),
        (["--evaluate.long.data.points=9"], "evaluate.long.examples", 1280),
    ],
)
def test_flags(flags, key, value):
    assert settings(*flags)[key] == value


def test_a_plus_appends_and_later_arguments_go_to_the_last_item():
    Path("mine.yaml").write_text("extends: tiny.yaml\ntrainer: {callbacks: LearningRateMonitor, logger: true}")
    flags = ["callbacks+=EarlyStopping", "callbacks.monitor=train/loss", "callbacks.patience=7", "logger+=CSVLogger"]
    flags = [f"--trainer.{flag}" for flag in [*flags, "logger.init_args.save_dir=logs"]]
    built = load_recipe("mine.yaml", parse_flags(flags)).trainer_arguments()
    assert [type(each).__name__ for each in built["callbacks"]] == ["LearningRateMonitor", "EarlyStopping"]
    assert built["callbacks"][1].patience == 7 and [each.save_dir for each in built["logger"]] == ["logs"]


def test_what_the_user_typed_wins_over_an_evaluations_own_settings():
    own = {"data": {"length": 5, "test_lengths": [9]}, "model": {"halting": {"cap": 3}}}
    recipe = load_recipe(written := {"extends": "length/parity", "evaluate": {"standard": own, "confidence": own}})

    def evaluated(recipe, name):
        evaluation = recipe.evaluations[name]
        task = recipe.task(evaluation["data"])
        return task.length, list(task.test_lengths), recipe.model(task.spec, evaluation["model"]).halting.cap

    typed = {"data.length": 4, "data.test_lengths": [7], "model.halting.cap": 2}
    assert evaluated(recipe.for_evaluation(typed), "standard") == (4, [7], 2)
    assert evaluated(recipe.for_evaluation(typed), "confidence") == (4, [7], 3)  # Its rule is what it is for.
    assert evaluated(load_recipe(written, typed), "standard") == (5, [7], 2)  # Here the length is the training's.
    assert evaluated(recipe.for_evaluation({"evaluate.standard.data.length": 6, **typed}), "standard") == (6, [7], 2)


class Colour(Enum):
    RED = 1


class Typed(CausalMask):
    def __init__(
        self,
        colour: Colour | None = None,
        pair: tuple[int, float] = (1, 2.0),
        by_step: dict[int, Path] | None = None,
        layer: type[torch.nn.Module] = torch.nn.ReLU,
        function: Callable | None = None,
        later: "NotImported" = None,  # noqa: F821
        untyped=(1, 2),
        inner=CausalMask(),
    ):
        self.got = {name: value for name, value in locals().items() if name != "self"}


@pytest.mark.parametrize(
    ("name", "written", "expected"),
    [
        ("colour", "RED", Colour.RED),
        ("pair", [3, 4], (3, 4.0)),
        ("by_step", {"2": "a"}, {2: Path("a")}),
        ("layer", "torch.nn.GELU", torch.nn.GELU),
        ("function", "torch.nn.functional.relu", torch.nn.functional.relu),
        ("later", {"a": [1]}, {"a": [1]}),
        ("untyped", [3], (3,)),
        ("inner", "text", "text"),
    ],
)
def test_a_users_annotation_converts_the_value_and_the_stored_recipe_gives_it_again(name, written, expected):
    recipe = load_recipe("tiny.yaml", {"model.mask": Typed, f"model.mask.{name}": written})
    Path("stored.yaml").write_text(recipe.yaml())
    stored = load_recipe("stored.yaml", allow=[Typed])
    assert stored.data == recipe.data
    assert repr(stored.model(stored.task().spec).backbone.mask.got[name]) == repr(expected)


def test_a_users_class_with_the_name_of_one_of_ours_replaces_it():
    class Transformer(icl_lightning.Transformer):
        pass

    recipe = load_recipe("tiny.yaml", {"model": Transformer, "model.width": 8})
    assert type(recipe.model(recipe.task().spec)) is Transformer


KEYS = ["seed", "data", "data.curriculum", "data.curriculum.start", "model.mixer", "model.mask.class_path", "expect"]
KEYS += ["model.optimizer.betas", "model.init_args", "model.dict_kwargs", "evaluate", "evaluate.a", "evaluate.a.data"]
KEYS += ["evaluate.standard.solvers", "checkpoints", "trainer", "trainer.logger", "trainer.callbacks+", "model.halting"]
WORDS = st.sampled_from(["class_path", "init_args", "size", "WindowMask", "lstm", "a.b", "", "<object>"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.sampled_from([-1, 2, 0.5]) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=3,
)


@hypothesis_settings(max_examples=50)
@given(st.sampled_from(KEYS), VALUES, st.sampled_from([{}, {"format": 1}, {"format": 2}, {"format": "3"}]))
def test_any_value_under_any_key_is_taken_or_refused_in_one_line(key, value, version):
    try:
        recipe = load_recipe({**parse_yaml(TINY, "tiny"), **version, key: value})
        recipe.trainer_arguments()
    except UsageError as error:
        assert "\n" not in str(error)
    else:
        assert parse_yaml(recipe.yaml(), "stored") == recipe.data


def test_extends_merges_and_another_class_starts_afresh():
    Path("sub folder").mkdir()
    Path("sub folder/a.yaml").write_text("extends: ../tiny.yaml\nmodel: {optimizer: {class_path: Muon, momentum: 0.5}}")
    Path("sub folder/b.yaml").write_text(
        "extends: a.yaml\nmodel: {width: 32, optimizer: AdamW}\nevaluate.standard.solvers.least_squares: null"
    )
    found = settings(recipe="sub folder/b.yaml")
    assert (found["model.layers"], found["model.width"], found["model.optimizer.lr"]) == (2, 32, 0.001)
    assert not [key for key in found if "momentum" in key or "least_squares" in key]


def test_a_list_of_parents_is_laid_in_order_and_a_shared_parent_comes_once():
    Path("wide.yaml").write_text("extends: tiny.yaml\nmodel: {width: 32, layers: 3}")
    Path("deep.yaml").write_text("extends: tiny.yaml\nmodel: {layers: 5}")
    Path("both.yaml").write_text("extends: [wide.yaml, deep.yaml]\nseed: 4")
    for recipe in ("both.yaml", {"extends": ["wide.yaml", "deep.yaml"], "seed": 4}):
        found = settings(recipe=recipe)
        assert [found[key] for key in ("model.width", "model.layers", "model.heads", "seed")] == [32, 5, 2, 4]
    found = settings(recipe={"extends": ["length/binary-sum", "length/variants/next-token"]})
    assert (found["data"], found["data.format"]) == ("icl_lightning.BinarySumTask", "next_token")
    assert found["model.mask"] == "icl_lightning.CausalMask"  # Under the task's window, it could not see the query.


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_recipes_as_people_save_them(encoding, newline):
    Path("mon été.yml").write_text(f"# Résumé\n\n---\ndescription: Café\n{TINY}\n\n", encoding, newline=newline)
    assert settings(recipe="mon été.yml") == {**settings(), "description": "Café"}


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))
DEEP_ALIASES = "a0: &a0 []\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("seed: 0\nmodel: [1,\ndata: }", "line 3"),
        ("seed: 0\nmodel:\n\tlayers: 2", "line 3.*not tabs"),
        ("```yaml\nseed: 0\n```", "Remove the ```"),
        ("data: {class_path: }", "class_path is empty"),
        ("seed: 0\nseed: 1", "line 2: the key 'seed' appears twice"),
        ("seed:\xa00\nmodel: x", "no-break spaces"),
        ("", "is empty"),
        ("- a", "key: value"),
        ("1: 2", "key must be text"),
        ("description: Café".encode("cp1252"), "not UTF-8"),
        ("seed: !!python/object/apply:os.getcwd []", "not plain data"),
        ("seed: !!int x", "tag"),
        ("#" * 300_000, "256 KiB"),
        ("a: " + "[" * 50_000, "32 levels"),
        ("a: " + "x" * 5000, "4096"),
        (ALIASES, "10,000 values"),
        (DEEP_ALIASES, "32 levels"),
        ("a: &a [*a]", "alias is inside"),
        (".".join("a" * 40) + ": 1", "32 names"),
        ("{a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a: " * 30 + "1" + "}" * 30, "32 levels"),
        ("extends: bad.yaml", "circle"),
        ("extends: [tiny.yaml, bad.yaml]", "circle"),
        ("extends: [[tiny.yaml]]", "or a list of them"),
        ("extends: tiny.yml", "Did you mean 'tiny.yaml'"),
        ("format: 4", "Upgrade"),
        ("format: two", "must be a whole number"),
        ("seed: 1", "data"),
        ("extends: tiny.yaml\ndescription: [a]", "description must be text, but"),
        ("extends: tiny.yaml\nmodel.optimizer.betas: [0.9]", "a list of 2 values"),
        ("extends: tiny.yaml\nevaluate.standard.solvers.model: LeastSquares", "the trained network's name"),
        *(
            (f"extends: tiny.yaml\nevaluate.standard.solvers: {{'{name}': LeastSquares}}", "one short line")
            for name in ("=sum", " padded", "padded ", "a" * 65)
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_files_are_refused_with_their_cause(content, cause):
    Path("bad.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UsageError, match=cause):
        settings(recipe="bad.yaml")


def test_a_long_chain_of_extends_is_refused():
    for link in range(20):
        Path(f"{link}.yaml").write_text(f"extends: {link + 1}.yaml")
    with pytest.raises(UsageError, match="limit of 16"):
        settings(recipe="0.yaml")


def test_a_relative_bound_is_on_the_ratio_of_two_predictors():
    rows = [Row("standard", name, "error", 3, value, 0, 0) for name, value in (("model", 0.2), ("a", 0.8), ("b", 0))]
    claims = [Expectation(metric="error", x=3, relative_to=name, at_most=0.3) for name in ("a", "model", "b")]
    assert [(each.measured, each.holds) for each in judge(claims, rows)] == [(0.25, True), (1, False), (None, False)]


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
scalars |= st.sampled_from(["1e-3", "08", "no", "1_0", "2026-01-01", "1:30", "="])


@given(st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=12))
def test_what_is_written_reads_back(content):
    assert parse_yaml(format_yaml(content), "text") == content


@pytest.mark.parametrize(("written", "text"), [("", ""), ("2024", "2024"), ("0.5", "0.5"), ("'a: b'", "a: b")])
def test_a_description_may_be_empty_or_a_number(written, text):
    Path("mine.yaml").write_text(f"extends: tiny.yaml\ndescription: {written}")
    assert settings(recipe="mine.yaml")["description"] == settings(f"--description={written}")["description"] == text

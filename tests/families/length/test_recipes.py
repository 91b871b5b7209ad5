"""`standard` is the model's own halting rule in every recipe, and the oracle is scored beside it."""

import pytest

import icl_lightning as icl
from icl_lightning.config.read import read_recipe, shipped_recipes

SMALL = {
    "trainer.max_steps": 2,
    "data.length": 3,
    "data.validation_examples": 8,
    "model.halting.cap": 1,
    "evaluate.confidence": None,
    "evaluate.confidence_per_example": None,
    "expect": [],
    **{
        f"evaluate.{name}": {"examples": 8, "data.test_lengths": [4], "track": ["loops"]}
        for name in ("standard", "oracle")
    },
}


def loops(rows):
    return {row.evaluation: row.value for row in rows if row.metric == "loops"}


@pytest.mark.usefixtures("icl")  # For its quick figures.
def test_standard_follows_the_models_rule_and_the_oracle_does_not():
    run = icl.fit("length/copy", SMALL)
    assert loops(run.results) == {"standard": 1, "oracle": 4}
    tracked = {name: value for name, _, value in run.curves() if name.startswith("tracked/")}
    assert tracked == {"tracked/standard/loops": 1, "tracked/oracle/loops": 4}
    stops = {row.predictor: row.value for row in icl.analyze("loops", run).rows if row.metric == "stop"}
    assert (stops["own_rule"], stops["oracle"]) == (1, 4)
    assert loops(run.evaluate({"model.halting": icl.FixedHalting(7)}).rows) == {"standard": 7, "oracle": 4}


def test_no_recipe_changes_the_model_in_standard_or_scores_the_oracle_under_another_name():
    for name in shipped_recipes("length/*.yaml"):
        evaluations = {key: each for key, each in read_recipe(name).config.get("evaluate", {}).items() if each}
        assert "model" not in evaluations.get("standard", {}), name
        assert {key for key, each in evaluations.items() if "OracleHalting" in str(each)} <= {"oracle"}, name

"""The shipped suite compares on equal terms, and its claims hold."""

import pytest
import torch

import icl_lightning as icl
from icl_lightning.run.sweeps import compare


def test_all_variants_get_the_same_problems_and_the_same_block(monkeypatch):
    def stop(sweeps, *_):
        raise StopIteration(sweeps)

    monkeypatch.setattr(compare, "run_sweeps", stop)
    with pytest.raises(StopIteration) as stopped:
        icl.compare(suite="reasoning")
    for whole in stopped.value.value:
        recipes = {member.labels["variant"]: member.recipe() for member in whole.members}
        assert list(recipes) == ["direct", "deep", "looped", "pauses", "chain", "latent"]
        assert (
            len(
                {
                    (recipe.max_steps, str(recipe.config["model"]["init_args"]["optimizer"]))
                    for recipe in recipes.values()
                }
            )
            == 1
        )
        blocks, problems = set(), []
        for recipe in recipes.values():
            task = recipe.task()
            blocks.add(str(recipe.model(task.spec).backbone.blocks[0]))
            problems.append([[*task.queries(task.batch(split, 2000))] for split in ("train", "test")])
        assert len(blocks) == 1
        torch.testing.assert_close(problems, problems[:1] * 6)
        # Training reaches the stage that is tested, in which every step is a pause.
        staged = recipes["latent"]
        assert staged.task().stage(staged.max_steps - 800)["replaced"] >= staged.task().length


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "variant", "at_least", "direct_under"), [("hops", "looped", 0.9, 0.6), ("products", "chain", 0.95, 0.5)]
)
def test_thinking_longer_solves_what_one_block_cannot(recipe, variant, at_least, direct_under):
    card = icl.compare(["direct", variant], {"seed": 10}, suite="reasoning", recipes=f"reasoning/{recipe}")
    means = {row.variant: row.mean for row in card.rows}
    assert means["exact"] == 1 and means[variant] >= at_least and means["direct"] < direct_under
    assert [row.unlearned for row in card.rows if row.kind == "model"] == [1, 0]

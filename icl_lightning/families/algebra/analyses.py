"""How does a model do algebra? Each public function here is a command of `icl analyze`.

Each experiment has a control. Whatever it chooses or trains, heads or a subspace, comes from other sequences than those
it is tested on.
"""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy, deepcopy
from itertools import count, islice
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

import icl_lightning as icl
from icl_lightning.families.algebra.cayley import read_table
from icl_lightning.families.algebra.facts import read_facts
from icl_lightning.families.algebra.mechanisms import MECHANISMS, UNKNOWN, SymbolicSolver, credit
from icl_lightning.families.algebra.structures import kind
from icl_lightning.families.algebra.task import MAX_FACTS, AlgebraTask

Heads = Mapping[str, Tensor]
"""A tensor (example, head) for each `L.heads`."""

MAX_PAIRS = 10**7
MAX_EXAMPLES_FOR_EACH = 4096
_MAX_HEADS = 4
_MAX_PLANTED = 4
_BATCH_SIZE = 32
_BINS = 25
_COVERAGE_KEY, _CONTROL_KEY = 3, 4  # For generators, past the keys of the splits.
_MODELS_SHARE = 8  # The model costs far more than the mechanisms, so it sees one sequence in so many.


def _variant(task: icl.Task, **changes: Any) -> AlgebraTask:
    """The algebra task with another `mix` or `distribution`."""
    if not isinstance(task, AlgebraTask):
        raise icl.UsageError(f"This analysis needs an AlgebraTask, but the run's task is {type(task).__name__}.")
    changed = copy(task)
    vars(changed).update(changes)
    return changed


def coverage(run: icl.Run, *, facts: int = 200, mix: float = 0.5, examples: int = 256) -> icl.Report:
    """The share of algebra queries that each of five symbolic mechanisms solves, beside the model.

    The `auc` is that share's mean over the number of facts. `any_commute` is `standard` as the paper counts it: `y x`
    solves `x y` even where they differ. `model_accuracy` is on the queries that one mechanism, or none, solves.

    Args:
        facts: Average over 1 to so many facts.
        mix: The task's mix. The published table has 0.5.
        examples: For each number of facts. The model sees an eighth.
    """
    task, model, *_ = run.setup()
    icl.check_range("facts", facts, 1, MAX_FACTS)
    icl.check_range("mix", mix, 0, 1)
    icl.check_range("examples", examples, 1, MAX_EXAMPLES_FOR_EACH)
    algebra, means, shown = _variant(task, mix=mix), icl.Means(), -(-examples // _MODELS_SHARE)
    binned, width = icl.Means(), -(-facts // _BINS)  # One number of facts has too few examples for a smooth line.

    def add(evaluation: str, predictor: str, solved: Tensor, k: int) -> None:
        means.add(evaluation, predictor, "coverage", solved, k)
        means.add(evaluation, predictor, "auc", solved)
        binned.add(evaluation, predictor, "share_solved", solved, min(facts, k - (k - 1) % width + width // 2))

    for index, distribution in enumerate(("standard", "holdout")):
        # A model that cannot take the longest fails at once.
        for k in icl.progress(range(facts, 0, -1), f"Numbers of facts, {distribution}"):
            rng = icl.generator(task.eval_seed, _COVERAGE_KEY, index, k)
            drawn, worlds = algebra.draw(examples, rng, {**algebra.difficulty, "facts": k}, distribution)
            for evaluation in ("any_commute", "standard") if distribution == "standard" else ("holdout",):
                credited = credit(drawn, algebra.symbols, trust_commute=evaluation == "any_commute")
                for place, name in enumerate(MECHANISMS):
                    add(evaluation, name, credited == place, k)
                add(evaluation, "all", credited != UNKNOWN, k)
            for part in torch.arange(shown).split(max(1, 2**24 // algebra.layout.length(k) ** 2)):
                batch = algebra.rows(drawn[part], worlds[part], distribution)
                right = icl.predict(model, batch)[:, -1].argmax(dim=-1) == batch.targets[:, -1]
                add(distribution, "model", right, k)
                for place, name in (*enumerate(MECHANISMS), (UNKNOWN, "none")):
                    means.add(distribution, name, "model_accuracy", right[credited[part] == place])
    rows = icl.Rows(means.rows(), icl.Count(examples * facts))
    for row in rows:
        if row.predictor == "model" or row.metric == "model_accuracy":
            row.over = icl.Count(shown * facts)
    note = f"The model sees one in {_MODELS_SHARE} of the sequences, so its results are over the smaller number below."
    figure = icl.figures.draw_rows([row for row in binned.rows() if row.evaluation != "any_commute"], "facts", 2)
    return icl.Report(
        rows, axis="facts", figures={"coverage": figure}, printed=[note, *(row for row in rows if row.x is None)]
    )


def _pairs(
    task: icl.Task, distribution: str, split: Literal["validation", "test"], examples: int
) -> Iterator[tuple[icl.Batch, icl.Batch]]:
    """Sequences of a distribution, each with an independent hold-out sequence that has another query and answer."""
    icl.check_range("examples", examples, 1, MAX_PAIRS)
    own, other = _variant(task, distribution=distribution), _variant(task, distribution="holdout")
    for index in count(step=2):
        clean, corrupt = own.batch(split, index), other.batch(split, index + 1)
        differs = (_query(clean) != _query(corrupt)).any(dim=-1) & (clean.targets[:, -1] != corrupt.targets[:, -1])
        kept = differs.nonzero()[:examples, 0]
        yield from ((clean.select(part), corrupt.select(part)) for part in kept.split(_BATCH_SIZE) if len(part))
        if not (examples := examples - len(kept)):
            return


def _query(batch: icl.Batch) -> Tensor:
    return read_facts(batch.inputs)[0][:, -1, :2]


def copying(run: icl.Run, *, examples: int = 200) -> icl.Report:
    """Find the heads that copy an algebra fact, by their indirect effect, beside random heads.

    Args:
        examples: Unseen sequences to test on.
    """
    task, model, *_ = run.setup()
    means = icl.Means()
    for name in ("copy", "commute"):
        pairs = icl.progress(_pairs(task, name, "validation", examples), "Scoring heads")
        scores = [icl.indirect_effects(model, *pair) for pair in pairs]
        best = _add_head_scores(means, name, "head_effect", scores)
        _test_best_heads(model, task, name, name, best, examples, means)
    rows = icl.Rows(means.rows(), icl.Count(examples))
    return icl.Report(rows, axis="heads", figures={"copying": icl.figures.draw_rows(rows, "heads exchanged")})


def _probability(logits: Tensor, answers: Tensor) -> Tensor:
    return logits.softmax(dim=-1).cpu().gather(1, answers[:, None])[:, 0]


def _add_head_scores(means: icl.Means, evaluation: str, metric: str, scores: Sequence[Heads]) -> dict[str, Tensor]:
    """Add a row for each head, and return their means."""
    joined = {name: torch.cat([each[name] for each in scores]) for name in scores[0]}
    for name, values in joined.items():
        layer = name.removesuffix(".heads")
        for head, column in enumerate(values.T):
            means.add(evaluation, f"head {layer}.{head}", metric, column, proportion=False, layer=layer, head=head)
    return {name: values.mean(dim=0) for name, values in joined.items()}


def _test_best_heads(
    model: nn.Module, task: icl.Task, distribution: str, evaluation: str, scores: Heads, examples: int, means: icl.Means
) -> None:
    """Move heads both ways: into the corrupt run for their effect, and into the clean run to knock them out.

    The control draws its heads anew for each sequence, from among those that are not the best.
    """
    ranks = torch.cat(list(scores.values())).argsort(descending=True).argsort().cpu()
    layers = {name: len(values) for name, values in scores.items()}
    most, rng = min(_MAX_HEADS, len(ranks) // 2), icl.generator(task.eval_seed, _CONTROL_KEY)
    for clean, corrupt in icl.progress(_pairs(task, distribution, "test", examples), "Exchanging heads"):
        answers = clean.targets[:, -1]
        from_clean, from_corrupt = (icl.capture(model, each, ["*.heads", "output"]) for each in (clean, corrupt))
        before = _probability(from_corrupt["output"][:, -1], answers)
        for heads in range(most + 1):
            choices = icl.beside_random_heads(ranks < heads, ranks < most, layers, len(answers), rng)
            for predictor, chosen in choices.items():
                moved = icl.patch_heads(model, corrupt, from_clean, chosen)
                without = icl.patch_heads(model, clean, from_corrupt, chosen)
                effect = _probability(moved, answers) - before
                means.add(evaluation, predictor, "indirect_effect", effect, heads, proportion=False)
                means.add(evaluation, predictor, "accuracy", without.argmax(dim=-1).cpu() == answers, heads)


def identity(run: icl.Run, *, examples: int = 200) -> icl.Report:
    """Find the heads that boost a query's symbols and suppress the identity, and plant false identity facts.

    Args:
        examples: Unseen sequences to test on.
    """
    task, model, *_ = run.setup()
    means, boosts, suppressions = icl.Means(), list[Heads](), list[Heads]()
    for batch, _ in _pairs(task, "identity", "validation", examples):
        x, y = _query(batch).unbind(dim=-1)
        each, answer = (x != y).nonzero()[:, 0], batch.targets[x != y, -1]
        neutral = (x + y)[each] - answer
        shares = {name: share.cpu() for name, share in icl.logit_attribution(model, batch).items() if "heads" in name}
        # Only differences between logits matter. A head boosts both symbols as much as the one that it boosts less.
        shares = {name: share - share.mean(dim=-1, keepdim=True) for name, share in shares.items()}
        boosts.append({name: share[each, :, answer].minimum(share[each, :, neutral]) for name, share in shares.items()})
        suppressions.append({name: -share[each, :, neutral] for name, share in shares.items()})
    if not any(len(values) for heads in boosts for values in heads.values()):
        raise icl.UsageError("No sequence had a query of two different symbols. Use more examples.")
    for role, scores in (("boosting", boosts), ("suppression", suppressions)):
        best = _add_head_scores(means, role, "head_logit", scores)
        _test_best_heads(model, task, "identity", role, best, examples, means)
    planted = _plant_identities(model, _variant(task, distribution="holdout"), examples, means)
    counts = {"boosting": icl.Count(examples), "suppression": icl.Count(examples), "planted": icl.Count(planted)}
    # Neither role gives an answer alone, so neither has an indirect effect.
    rows = icl.Rows((row for row in means.rows() if row.metric != "indirect_effect"), counts)
    figure = icl.figures.draw_rows(rows, "heads exchanged, or false facts", columns=2)
    return icl.Report(rows, axis="number", figures={"identity": figure})


def _plant_identities(model: nn.Module, task: AlgebraTask, examples: int, means: icl.Means) -> int:
    """Overwrite facts with `a y = a`, and count the answers x to `x y`. The control plants `a w = a` for another w.

    Any true fact about the same two symbols is overwritten too, so that no cell has two answers.
    Returns the number of sequences that could be used.
    """
    rng, used = icl.generator(task.eval_seed, _CONTROL_KEY), 0
    for batch in task.held_out("test", examples):
        facts, _ = read_facts(batch.inputs)
        x, y, answer = *_query(batch).unbind(dim=-1), batch.targets[:, -1]
        others = task.members(batch)[:, -1].scatter(1, _query(batch), False)
        kept = (x != y) & (answer != x) & (answer != y)  # So `others` holds the answer, at least.
        if not kept.any():
            continue
        used += int(kept.sum())
        drawn = torch.multinomial(others[kept].float(), _MAX_PLANTED + 1, replacement=True, generator=rng)
        places = torch.rand(len(drawn), task.facts - 1, generator=rng).argsort()[:, :_MAX_PLANTED]
        for predictor, claimed in (("query symbol", y[kept]), ("other symbol", drawn[:, -1])):
            planted = facts[kept]
            for number in range(places.shape[1] + 1):
                if number:
                    false = torch.stack([drawn[:, number - 1], claimed, drawn[:, number - 1]], dim=-1)[:, None]
                    planted[torch.arange(len(false)), places[:, number - 1]] = false[:, 0]
                    planted = false.where((planted[..., :2] == false[..., :2]).all(dim=-1, keepdim=True), planted)
                changed = batch.select(kept)._replace(inputs=task.layout.write(planted)[0])
                chosen = icl.predict(model, changed)[:, -1].argmax(dim=-1)
                means.add("planted", predictor, "follows", chosen == x[kept], number)
    return used


def closure(run: icl.Run, *, examples: int = 512, rank: int | None = None, steps: int = 200) -> icl.Report:
    """Train a subspace that carries the query's group into another sequence, beside a random one.

    `closure` asks whether the answer is in that group, and `same_answer` whether it is the other sequence's own
    answer, in which case the subspace holds more than the group.

    Args:
        examples: Unseen sequences to test on.
        rank: The subspace's size. By default, the number of symbols.
        steps: Training steps for each layer, of up to 32 pairs each.
    """
    task, model, *_ = run.setup()
    icl.check_range("steps", steps, 1, MAX_PAIRS // _BATCH_SIZE)
    algebra = _variant(task)
    tests = next(_pairs(task, "holdout", "test", examples))
    layers = list(icl.capture(model, tests[0], "*.state"))
    means, rank = icl.Means(), algebra.symbols if rank is None else rank

    def outside_group(outputs: Tensor, source: icl.Batch) -> Tensor:
        inside = outputs.where(algebra.members(source)[:, -1].to(outputs.device), -torch.inf)
        return (outputs.logsumexp(dim=-1) - inside.logsumexp(dim=-1)).mean()

    for layer, name in enumerate(layers):
        training = islice(_pairs(task, "holdout", "validation", steps * _BATCH_SIZE), steps)
        learned = icl.learn_subspace(model, name, training, rank, loss=outside_group, seed=task.eval_seed)
        random = icl.learn_subspace(model, name, [tests], rank, lr=0, seed=task.eval_seed)
        for base, source in _pairs(task, "holdout", "test", examples):
            members = algebra.members(source)[:, -1]
            for predictor, basis in (("learned", learned), ("random", random), ("none", random[:, :0])):
                with torch.no_grad():
                    chosen = icl.swap_subspace(model, name, base, source, basis).argmax(dim=-1).cpu()
                means.add("subspace", predictor, "closure", members[torch.arange(len(chosen)), chosen], layer)
                means.add("subspace", predictor, "same_answer", chosen == source.targets[:, -1], layer)
    rows = icl.Rows(means.rows(), icl.Count(examples))
    return icl.Report(rows, axis="layer", figures={"closure": icl.figures.draw_rows(rows, "after layer", columns=2)})


def table(run: icl.Run, file: Path, *, examples: int = 512) -> icl.Report:
    """Check a Cayley table of yours against the axioms, and score an algebra model on it.

    Args:
        file: A CSV file with a Cayley table.
        examples: Unseen sequences to test on.
    """
    task, model, *_ = run.setup()
    _variant(task)
    cayley, changes = read_table(Path(file)), {"table": str(Path(file).absolute()), "structures": None, "mix": 0.0}
    rows = []
    for name in ("standard", "holdout"):
        task = run.build_task({**changes, "distribution": name})
        found = icl.evaluate(task, {"model": model, "mechanisms": SymbolicSolver()}, examples=examples, name=name)
        rows += [row for row in found if row.metric == "accuracy"]
    recipe = deepcopy(run.recipe)
    recipe["data"]["init_args"].update(changes)
    return icl.Report(rows, printed=[f"{file} is a {kind(cayley)} of {len(cayley)} elements.", *rows], recipe=recipe)

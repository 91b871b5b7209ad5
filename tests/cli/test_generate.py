"""`icl generate` prints what a model really writes."""

import re

import pytest
import torch

import icl_lightning
from icl_lightning import Batch, ParityTask
from icl_lightning.core.sampling import answer_query


class Script(icl_lightning.Model):
    """Writes a fixed text, and then its last character for ever."""

    def __init__(self, task, text):
        super().__init__(task.spec)
        self.tokens = torch.tensor([task.vocabulary.index(symbol) for symbol in text])

    def forward(self, batch):
        done = self.spec.regions(batch.inputs)[1].cumsum(dim=1) - 1
        return torch.eye(self.spec.output_size)[self.tokens[done.clamp(0, len(self.tokens) - 1)]]


@pytest.mark.parametrize(
    ("text", "max_tokens", "expected"),
    [
        ("10=0#1", None, ("10=0#", "0")),
        ("=1#", None, ("=1#", "1")),
        ("1010=1=01#", None, ("1010=1=01#", "01")),  # Longer than the true answer.
        ("10#", None, ("10#", "")),
        ("10=0#", 4, ("10=0", None)),
        ("=1", 30, ("=" + "1" * 29, None)),
    ],
)
def test_it_writes_until_the_stop_token_wherever_the_true_answer_ends(text, max_tokens, expected):
    task = ParityTask(length=8, format="chain")
    assert answer_query(Script(task, text), task, "11", 1, 0, 0, max_tokens) == [expected]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    model = {"class_path": "Transformer", "init_args": {"layers": 1, "width": 8, "tokens": "plain"}}
    recipe = {"data": ParityTask(length=4, format="chain"), "model": model, "trainer": {"max_steps": 1}}
    return icl_lightning.fit(recipe, {"evaluate.standard.examples": 4}, out=tmp_path_factory.mktemp("writes") / "run")


def test_the_command_prints_the_likeliest_tokens_or_seeded_samples(icl, run):
    row = [1, 0, run.task.start]
    while row[-1] != run.task.end and len(row) <= run.task.spec.max_length:
        row.append(int(run.model(Batch(torch.tensor([row]), None, None))[0, -1].argmax()))
    assert icl("generate", run.path, "1 0").out.startswith(f"Written: {run.task.decode(torch.tensor(row[3:]))}\n")

    first, again, other = (icl("generate", run.path, "10", "--samples=9", f"--seed={seed}").out for seed in (1, 1, 2))
    written = re.findall("Written: (.*)", first)
    assert first == again != other and len(written) == 9 and len(set(written)) > 1
    assert first.count("Answer: ") == sum(text.endswith("#") for text in written) == 9 - first.count("did not stop")


def test_a_model_that_answers_all_at_once(icl):
    total = f"{0b10110111 + 0b01101101:09b}"
    printed = icl("generate", "pretrained:length/addition", "10110111+01101101").out
    assert printed == f"Written: {total}#\nAnswer: {total}\n"


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        (None, ["12"], "not a query"),
        (None, ["1" * 30], "positions stop at"),
        (None, ["1", "--samples=2", "--temperature=0"], "above 0"),
        (None, ["1", "--temperature=-1"], "temperature must be"),
        (None, ["1", "--temperature=nan"], "temperature must be"),
        (None, ["1", "--samples=0"], "samples must be"),
        (None, ["1", "--max-tokens=0"], "max_tokens must be"),
        (None, ["1", f"--seed={2**70}"], "seed must be"),
        ("length/addition", ["1+1", "--samples=2"], "token by token"),
        ("length/addition", ["1+1", "--max-tokens=2"], "cannot act"),
        ("regression/linear", ["1"], "can be typed"),
    ],
)
def test_what_cannot_work_is_refused(icl, run, name, arguments, cause):
    assert cause in icl("generate", f"pretrained:{name}" if name else run.path, *arguments, status=2).err

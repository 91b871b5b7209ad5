"""Training does what it was told, and a run keeps what it was made from."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import assert_same_weights, checkpoint, plain_trainer, python, weights
from lightning.pytorch.callbacks import EMAWeightAveraging

import icl_lightning
from icl_lightning import UsageError, fit

SAME = """\
import torch
import icl_lightning as icl


class Same(icl.Task):
    spec = icl.Spec(inputs="tokens", input_size=2, output_size=2, loss="cross_entropy", max_length=3)

    def sample(self, count, rng, stage):
        bits = torch.randint(2, (count, 3), generator=rng)
        return icl.Batch(bits, bits + 0, bits >= 0)
"""
RECIPE = {"data": "same.Same", "model": {"class_path": "Transformer", "layers": 1}, "trainer": {"max_steps": 9}}


def curve(run, name):
    return [point.value for point in run.curves() if point.name == name]


def test_until_a_weight_average_begins_it_is_the_current_weights(icl):
    settings = {"checkpoints.keep_every": 4, "trainer.val_check_interval": 4, "evaluate.standard.track": ["error"]}
    plain = fit("tiny.yaml", settings)
    late = fit("tiny.yaml", {**settings, "trainer.callbacks": [EMAWeightAveraging(update_starting_at_step=9)]})
    torch.testing.assert_close(weights(late, "step-8"), weights(plain, "step-8"), rtol=0, atol=0)
    for name in ("validation/error", "tracked/standard/error"):
        assert curve(late, name)[:2] == curve(plain, name)[:2] and curve(late, name)[-1] != curve(plain, name)[-1]
    with pytest.raises(UsageError, match="would average none"):
        fit("tiny.yaml", {"trainer.callbacks": [EMAWeightAveraging(update_starting_at_step=12)]})


def test_under_a_stock_trainer_an_average_that_never_begins_leaves_the_trained_weights():
    def trained(*callbacks):
        torch.manual_seed(0)
        model = icl_lightning.Transformer((task := icl_lightning.FunctionTask(seed=0)).spec, layers=1, width=8)
        plain_trainer(max_steps=2, callbacks=list(callbacks)).fit(model, task)
        return model.state_dict()

    torch.testing.assert_close(trained(EMAWeightAveraging(update_starting_at_step=9)), trained(), rtol=0, atol=0)


def test_an_extended_run_warms_up_again_also_across_a_resume(icl):
    fit("tiny.yaml", {"trainer.log_every_n_steps": 1, "checkpoints.keep_every": 13}, out="run")
    run = fit(None, {"trainer.max_steps": 48}, resume="run")
    shares = [rate / 0.01 for rate in curve(run, "train/rate")[11:16]]
    assert shares == pytest.approx([1 / 12, 1 / 3, 2 / 3, 34 / 48, 33 / 48])
    subprocess.run(["cp", "-r", "run", "cut"], check=True)
    for name in ("results.csv", *(f"checkpoints/{each}.ckpt" for each in ("last", "step-26", "step-39"))):
        Path("cut", name).unlink()
    fit(resume="cut")
    assert checkpoint("cut")["global_step"] == 48
    assert_same_weights("run", "cut")


@pytest.mark.slow
def test_a_run_from_a_script_keeps_its_module_and_origin_and_is_refused_once_the_code_acts_otherwise():
    Path("same.py").write_text(SAME)
    Path("train.py").write_text(f"import icl_lightning as icl\nicl.fit({RECIPE}, out='run', allow=['same'])")
    Path("again.py").write_text("import icl_lightning as icl\nicl.load_run('run', allow=['same'])")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["commit", "--allow-empty", "--message=First"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    python("train.py", "--label", "a b")
    (start,) = json.loads(Path("run/run.json").read_text())["training"]
    assert start["command"] == "train.py --label 'a b'"
    assert start["commit"] == subprocess.check_output([*git, "log", "--format=%H"], text=True).strip()
    assert Path("run/same.py").read_text() == SAME

    Path("same.py").write_text(SAME + "\n\ndef unrelated(): ...\n")
    python("again.py")
    Path("same.py").write_text(SAME.replace("bits + 0", "1 - bits"))
    refused = subprocess.run([sys.executable, "again.py"], capture_output=True, text=True)
    assert "The code in same has changed" in refused.stderr


def test_an_error_in_a_users_task_names_its_file_and_line(icl):
    Path("same.py").write_text(SAME.replace("bits + 0", "bits.view(7)"))
    Path("same.yaml").write_text(json.dumps(RECIPE))
    assert "same.py, line 10)" in icl("fit", "--recipe=same.yaml", "--allow=same", status=2).err


def test_a_length_task_may_set_its_attributes_after_its_parents():
    class First(icl_lightning.LengthTask):
        def __init__(self, kept=2, **settings):
            super().__init__(**settings)
            self.kept = kept

        def solve(self, queries):
            return queries[:, : self.kept], 1

    assert First(length=5).spec.max_length == 5 + 1 + 2


@pytest.mark.parametrize("key", ["text", -1, 0.5])
def test_a_generators_key_is_whole_numbers(key):
    with pytest.raises(UsageError, match="whole numbers"):
        icl_lightning.generator(key)

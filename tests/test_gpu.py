"""What only a real GPU can show. None of these has run yet. Run them with: pytest -m gpu"""

from pathlib import Path

import pytest
import torch
from helpers import assert_same_weights, checkpoint, finish, how_it_ran, start
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from icl_lightning import FunctionTask, Transformer, load_run

pytestmark = pytest.mark.gpu
LINE = ["fit", "--recipe=tiny.yaml", "--trainer.accelerator=cuda", "--trainer.deterministic=true"]  # So without TF32.


def values(run):
    return [row.value for row in load_run(run).results]


def test_the_gpu_trains_the_cpus_model_and_saves_it_for_any_machine(icl, tiny_run):
    assert "Running on cuda" in icl(*LINE, "--out=run").err
    assert all(each.is_cpu for each in tree_leaves(checkpoint("run")) if torch.is_tensor(each))
    assert_same_weights("run", tiny_run, tolerance=1e-3)


def test_a_batch_reaches_the_gpu_without_waiting_for_it():
    task = FunctionTask()
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch = task.batch("train", 1, "cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(batch.inputs.cpu(), task.batch("train", 1).inputs)


def test_causal_attention_runs_as_flash_attention():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("flash attention needs Ampere or later")
    task = FunctionTask()
    model = Transformer(task.spec).cuda()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), torch.autocast("cuda", torch.bfloat16):  # Any other kernel raises.
        assert model(task.batch("train", 0, "cuda")).isfinite().all()


@pytest.mark.parametrize("flags", ["--compile=true --trainer.precision=null", "--trainer.precision=16-mixed"])
def test_compiling_and_16_bits_follow_plain_training(icl, flags):
    icl(*LINE, "--trainer.max_steps=30", "--out=plain")
    icl(*LINE, "--trainer.max_steps=30", "--out=fast", *flags.split())
    assert how_it_ran("fast")["compiled"] == ("compile" in flags)
    assert values("fast") == pytest.approx(values("plain"), rel=0.05)


def test_running_out_of_the_gpus_memory_says_what_to_lower(icl):
    Path("greedy.py").write_text(
        "import lightning, torch\n"
        "class Greedy(lightning.Callback):\n"
        "    def on_train_batch_start(self, *_):\n"
        "        torch.empty(2**42, device='cuda')\n"
    )
    assert "Lower data.batch_size" in icl(*LINE, "--allow=greedy", "--trainer.callbacks=[greedy.Greedy]", status=1).err


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_gpus_train_the_model_of_one_cpu(tiny_run, strategy):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    finish(start(*LINE, "--out=run", "--trainer.devices=2", f"--trainer.strategy={strategy}", fresh=True))
    assert how_it_ran("run")["processes"] == 2
    assert_same_weights("run", tiny_run, tolerance=1e-3)


def test_the_quickstart_meets_its_bounds_on_a_gpu(icl):
    printed = icl("fit", "--recipe=regression/linear").out
    assert " ok " in printed and "MISS" not in printed

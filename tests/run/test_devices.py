"""Several real processes on the CPU, through the installed command."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import ONE_THREAD, ROOT, assert_same_weights, checkpoint, finish, free_port, how_it_ran, start

from icl_lightning import load_run

ROUNDING = 2e-4
ECHO = """
import atexit, os, pathlib, signal, time, lightning, torch
from icl_lightning import Batch, Spec, Task

class Echo(Task):
    spec = Spec(inputs="tokens", input_size=5, output_size=5, loss="cross_entropy", max_length=8)

    def sample(self, count, rng, stage):
        tokens = torch.randint(5, (count, 8), generator=rng)
        return Batch(tokens, tokens.roll(1, 1), torch.arange(8) >= torch.randint(1, 8, (count, 1), generator=rng))

class StopLastRank(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_rank == trainer.world_size - 1 and str(trainer.global_step) == os.environ.get("STOP_AT"):
            os.kill(os.getpid(), signal.SIGTERM)

class NameThreads(lightning.Callback):
    def on_train_start(self, trainer, _):
        threads = lambda: "".join(name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm"))
        pathlib.Path(f"training-{trainer.global_rank}").write_text(threads())
        atexit.register(lambda: pathlib.Path(f"exit-{trainer.global_rank}").write_text(threads()))

class FailOneRank(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        # As with NCCL, leaving the group waits for the other rank, which a broken connection may never wake.
        torch.distributed.destroy_process_group = lambda *_: time.sleep(1000)
        if str(trainer.global_rank) == os.environ["FAILS"]:
            raise ValueError("The cause.")
        time.sleep(int(os.environ["STUCK_FOR"]))
"""
RECIPE = """
extends: tiny.yaml
data: {class_path: echo.Echo, init_args: {batch_size: 11, validation_examples: 129}}
trainer: {callbacks: [echo.StopLastRank], val_check_interval: 4}
evaluate: {standard: {solvers: {least_squares: null}}}
expect: []
"""
LINE = ["fit", "--recipe=echo.yaml", "--allow=echo"]
TWO_TASKS = dict.fromkeys(("SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_STEP_NUM_TASKS"), "2")
TWO_TASKS |= dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0")


@pytest.fixture(autouse=True)
def users_task():
    """Its examples have unequal numbers of scored positions, and its batches do not split evenly."""
    Path("echo.py").write_text(ECHO)
    Path("echo.yaml").write_text(RECIPE)


def curves(icl, run):
    lines = [line.split(",") for line in icl("export", "curves", run).out.splitlines()[1:]]
    assert {"train/loss", "validation/loss"} <= {name for name, _, _ in lines}
    return {(name, step): float(value) for name, step, value in lines if "per_second" not in name}


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_processes_train_validate_and_resume_as_one_does(icl, strategy):
    icl(*LINE, "--out=alone")
    two = ["--trainer.devices=2", f"--trainer.strategy={strategy}", "--trainer.accumulate_grad_batches=2"]
    assert finish(start(*LINE, *two)).count("Results and figures") == 1
    (run,) = Path("runs").iterdir()
    assert_same_weights(run, "alone", ROUNDING)
    assert curves(icl, run) == pytest.approx(curves(icl, "alone"), abs=ROUNDING)
    assert len(list((run / "tensorboard").glob("events*"))) == 1
    assert all(type(p) is torch.nn.Parameter for p in load_run(run, allow=["echo"]).model.parameters())

    output = finish(start(*LINE, *two, "--resume=broken", env={**ONE_THREAD, "STOP_AT": "6"}), 143)
    assert json.loads(Path("broken/run.json").read_text())["status"] == "stopped"
    assert "Traceback" not in output
    assert checkpoint("broken")["global_step"] == 6
    shutil.copytree("broken", "fewer")
    finish(start(*LINE, *two, "--resume=broken"))
    assert_same_weights("broken", run)
    icl(*LINE, "--resume=fewer")
    assert_same_weights("fewer", "alone", ROUNDING)


@pytest.mark.slow
def test_two_processes_agree_on_an_early_stop_and_on_a_divergence():
    stopping = (
        "{class_path: EarlyStopping, init_args: {monitor: validation/accuracy, mode: max, stopping_threshold: 0}}"
    )
    finish(start(*LINE, "--out=early", "--trainer.devices=2", f"--trainer.callbacks=[{stopping}]"))
    assert checkpoint("early")["stop_at"] == 4 and load_run("early", allow=["echo"]).results
    diverging = ["--model.optimizer.adam_lr=1e30", "--checkpoints.every=1", "--trainer.log_every_n_steps=50"]
    assert "Traceback" not in finish(start(*LINE, "--out=run", "--trainer.devices=2", *diverging), 1)
    assert json.loads(Path("run/run.json").read_text())["status"] == "diverged"


@pytest.mark.slow
def test_the_installed_command_starts_its_other_rank_in_a_fresh_interpreter(icl):
    icl(*LINE, "--out=alone")
    output = finish(start(*LINE, "--out=run", "--trainer.devices=2", "--trainer.strategy=ddp", fresh=True))
    assert output.count("Results and figures") == 1
    assert_same_weights("run", "alone", ROUNDING)


@pytest.mark.slow
def test_torchrun_shards_a_run_that_one_process_began(icl, monkeypatch):
    icl(*LINE, "--out=alone")
    monkeypatch.setenv("STOP_AT", "5")
    icl(*LINE, "--out=run", status=143)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launcher += [f"--master-port={free_port()}", "-m", "icl_lightning.cli"]
    two = ["--trainer.devices=2", "--trainer.strategy=fsdp"]
    finish(start(*launcher, "fit", "--resume=run", "--allow=echo", *two, program=sys.executable, fresh=True))
    assert_same_weights("run", "alone", ROUNDING)
    assert [each["processes"] for each in json.loads(Path("run/run.json").read_text())["training"]] == [1, 2]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux names a process's threads.")
@pytest.mark.skipif(torch.__version__ < "2.8", reason="torch 2.7 gives gloo's threads no names.")
def test_no_thread_of_a_process_group_outlives_training():
    """One that frees a tensor while Python shuts down aborts its rank, and the launcher then ends the run."""
    flags = ["--trainer.devices=2", "--trainer.max_steps=1", "--trainer.callbacks=[echo.NameThreads]"]
    finish(start(*LINE, *flags, fresh=True))
    assert "gloo" in Path("training-0").read_text()
    assert "gloo" not in Path("exit-0").read_text()


@pytest.mark.slow
def test_two_nodes_as_slurm_starts_them(icl):
    icl(*LINE, "--out=alone")
    Path("hpc_ckpt_1.ckpt").write_text("Lightning would resume from this, left by another job.")
    job = {"SLURM_JOB_ID": "1", "SLURM_JOB_NAME": "icl", "SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1"}
    job |= {"SLURM_NNODES": "2", "SLURM_LOCALID": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    flags = ["--resume=run", "--trainer.num_nodes=2", "--trainer.strategy=ddp"]
    nodes = [start(*LINE, *flags, env={**ONE_THREAD, **job, "SLURM_PROCID": n, "SLURM_NODEID": n}) for n in "01"]
    assert ["Results and figures" in finish(node) for node in nodes] == [True, False]
    assert_same_weights("run", "alone", ROUNDING)


@pytest.mark.parametrize(
    "job",
    [{"SLURM_NTASKS": "1"}, pytest.param({"SLURM_NTASKS": "2", "ENVIRONMENT": "BATCH"}, marks=pytest.mark.slow)],
    ids=["one task", "without srun"],
)
def test_a_lone_slurm_task_starts_its_other_rank(job):
    job = {**ONE_THREAD, **job, "SLURM_JOB_ID": "1", "SLURM_JOB_NAME": "icl", "SLURM_PROCID": "0"}
    job |= {"SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
    output = finish(start(*LINE, "--out=run", "--trainer.devices=2", "--trainer.max_steps=1", env=job))
    assert output.count("Running on cpu: 2 processes") == 1
    assert how_it_ran("run")["processes"] == 2


@pytest.mark.parametrize(
    ("launched", "flag", "cause"),
    [
        ({"WORLD_SIZE": "4"}, "--trainer.devices=1", "4 processes were launched"),
        (TWO_TASKS, "--trainer.devices=3", "2 processes were launched"),
        ({"SLURM_NTASKS": "1"}, "--trainer.num_nodes=2", "nothing starts the others"),
    ],
)
def test_a_launcher_that_disagrees_with_the_recipe_is_refused(icl, monkeypatch, launched, flag, cause):
    for name, value in launched.items():
        monkeypatch.setenv(name, value)
    assert cause in icl(*LINE, flag, "--trainer.strategy=ddp", status=2).err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("fails", "stuck_for"),
    [("0", "1000"), pytest.param("1", "0", marks=pytest.mark.slow), pytest.param("1", "1000", marks=pytest.mark.slow)],
)
def test_the_error_of_one_rank_ends_all_with_its_message(fails, stuck_for):
    flags = ["--out=run", "--trainer.devices=2", "--trainer.callbacks=[echo.FailOneRank]"]
    process = start(*LINE, *flags, env={**ONE_THREAD, "FAILS": fails, "STUCK_FOR": stuck_for})
    output, _ = process.communicate(timeout=300)  # The output ends only when every rank has ended.
    assert process.returncode and "ValueError: The cause." in output
    assert fails == "0" or "Rank 1 failed" in output or "[rank: 1]" in output
    assert not Path("run/results.csv").exists()


@pytest.mark.slow
def test_the_script_for_a_gpu_reports_what_ran_and_what_failed():
    recipes = ["--recipes", Path("tiny.yaml").resolve(), "no/such-recipe"]
    options = ["--accelerator=cpu", "--parts=recipes", "--minutes=5", "--seconds=1", "--out=report", *recipes]
    settings = ["--trainer.max_steps=100000", "--compile=false"]
    finish(start(ROOT / "benchmarks/gpu.py", *options, *settings, program=sys.executable), status=1)
    title, *_, trained, missing = Path("report/report.md").read_text().splitlines()
    assert "not a GPU" in title and "| FAILED |" in missing and "no/such-recipe" in missing.partition("FAILED")[2]
    assert "| ok | Running on cpu" in trained and "ms a step" in trained

import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from helpers import assert_same_weights, checkpoint, finish, snapshot, start, wait_for, weights

from icl_lightning import UsageError, fit, load_run
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.recipe import CheckpointSchedule

LINE = ["fit", "--recipe=tiny.yaml", "--resume=run"]
STOPPER = """
import os, lightning
class Stop(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if str(trainer.global_step) == os.environ.get("STOP_AT"):
            os.kill(os.getpid(), int(os.environ["STOP_WITH"]))
"""


@pytest.fixture
def stop(icl, monkeypatch):
    """Run the line, and send it a signal at a step."""
    Path("stopper.py").write_text(STOPPER)

    def run(step, *flags, number=signal.SIGTERM):
        with monkeypatch.context() as patch:
            patch.setenv("STOP_AT", str(step))
            patch.setenv("STOP_WITH", str(int(number)))
            return icl(*LINE, "--allow=stopper", "--trainer.callbacks=[stopper.Stop]", *flags, status=128 + number)

    return run


def curve(icl, run, name="train/rate"):
    lines = [line.split(",") for line in icl("export", "curves", run).out.splitlines()]
    return [(int(step), float(value)) for found, step, value in lines[1:] if found == name]


@pytest.mark.parametrize(("number", "step"), [(signal.SIGTERM, 5), (signal.SIGINT, 1), (signal.SIGUSR1, 12)])
def test_a_signal_saves_and_fails_and_the_resume_is_exact(icl, stop, tiny_run, number, step):
    assert "icl fit --resume run" in stop(step, number=number).err
    assert checkpoint("run")["global_step"] == step
    assert not Path("run/results.csv").exists()
    assert RunFolder("run").state() == "stopped"
    assert RunFolder("run").read_record()["reason"] == f"Stopped by {number.name} at step {step}, and saved."
    icl("fit", "--resume=run", "--allow=stopper")
    assert json.loads(Path("run/run.json").read_text())["status"] == "finished"
    assert_same_weights("run", tiny_run)
    assert Path("run/results.csv").read_text() == (tiny_run / "results.csv").read_text()


@pytest.mark.slow
def test_repeated_sigkill_loses_nothing_and_leaves_one_series(icl):
    flags = ["--trainer.max_steps=300", "--checkpoints.every=7", "--trainer.val_check_interval=100"]
    icl("fit", "--recipe=tiny.yaml", "--out=unbroken", *flags)
    last = Path("run/checkpoints/last.ckpt")
    moments = [
        Path("run/recipe.yaml").exists,
        lambda: last.exists() and checkpoint("run")["global_step"] > 20,
        lambda: checkpoint("run")["global_step"] == 300,  # While it evaluates.
    ]
    for moment in moments:
        process = start(*LINE, *flags)
        wait_for(moment, process)
        process.kill()
        finish(process, -signal.SIGKILL)
    Path("run/checkpoints/.last.ckpt.partial").write_bytes(b"cut off")
    icl(*LINE, *flags)
    assert_same_weights("run", "unbroken")
    for name in ("train/rate", "curriculum/dims", "validation/loss"):
        assert curve(icl, "run", name) == curve(icl, "unbroken", name) != []


def test_steps_logged_after_the_checkpoint_are_not_shown_twice(icl, stop, tiny_run):
    stop(11, "--checkpoints.keep_every=4")
    Path("run/checkpoints/last.ckpt").unlink()
    log = next(Path("run/tensorboard").glob("events*"))
    log.rename(log.with_name("events.out.tfevents.0"))  # Logs are read in the order of the second in their names.
    icl(*LINE)
    assert_same_weights("run", tiny_run)
    assert [step for step, _ in curve(icl, "run")] == [2, 4, 6, 8, 10, 12]


def test_dropout_resumes_exactly(icl, stop):
    model = ["--model=SequenceModel", "--model.width=8", "--model.backbone=torch.nn.Dropout"]
    icl("fit", "--recipe=tiny.yaml", "--out=unbroken", *model)
    stop(5, *model)
    icl(*LINE, *model)
    assert_same_weights("run", "unbroken")


def test_intervals_count_optimiser_steps_and_accumulation_can_change_on_resume(icl, stop, tiny_run):
    stop(5, "--trainer.accumulate_grad_batches=3", "--trainer.val_check_interval=4")
    icl(*LINE, "--trainer.accumulate_grad_batches=2", "--trainer.val_check_interval=4")
    assert_same_weights("run", tiny_run, tolerance=1e-4)
    assert [step for step, _ in curve(icl, "run", "validation/loss")] == [4, 8, 12]


def test_resuming_a_finished_run_changes_nothing(icl, tiny_run):
    shutil.copytree(tiny_run, "run")
    before = snapshot("run")
    icl("fit", "--resume=run")
    icl(*LINE)
    assert "has finished" in icl("fit", "--resume=run", "--model.optimizer.lr=1", status=2).err
    assert "at step 12 already" in icl("fit", "--resume=run", "--trainer.max_steps=5", status=2).err
    assert snapshot("run") == before


def test_an_extended_run_follows_the_longer_schedule_and_keeps_its_first_results(icl):
    icl(*LINE)
    results, final = Path("run/results.csv").read_text(), weights("run")
    icl("fit", "--resume=run", "--trainer.max_steps=20", "--model.optimizer.lr=0.1")
    assert curve(icl, "run")[-4:] == [(step, pytest.approx(0.1 * (21 - step) / 20)) for step in (14, 16, 18, 20)]
    assert Path("run/evaluations/step-12/results.csv").read_text() == results != Path("run/results.csv").read_text()
    torch.testing.assert_close(weights("run", "step-12"), final)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--model.heads=4"], "model.heads is 2 there, and 4 here"),
        (["--model.optimizer=AdamW"], "model.optimizer"),
        (["--seed=1"], "seed"),
        (["--data.dims=4"], "input_size"),
        (["--recipe=tiny.yaml", "--model.optimizer.lr=0.5"], "another experiment"),
    ],
)
def test_a_change_that_the_run_cannot_follow_is_refused(icl, tiny_run, arguments, cause):
    before = snapshot(tiny_run)
    assert cause in icl("fit", "--resume", tiny_run, "--trainer.max_steps=20", *arguments, status=2).err
    assert snapshot(tiny_run) == before


@pytest.mark.parametrize("loss", ["moved away", "an old copy", "moved away, in format 1"])
def test_results_never_come_with_the_weights_of_an_earlier_step(icl, tiny_run, loss):
    checkpoints = Path(shutil.copytree(tiny_run, "run"), "checkpoints")
    for name in ("last.ckpt", "step-12.ckpt"):
        (checkpoints / name).unlink()
    if loss == "an old copy":
        shutil.copy(checkpoints / "step-8.ckpt", checkpoints / "last.ckpt")
    if "format 1" in loss:
        Path("run/run.json").write_text('{"format": 1, "axis": "position"}')
    for line in (["eval", "run"], ["export", "predictions", "run"], ["fit", "--recipe=tiny.yaml", "--init_from=run"]):
        assert "no checkpoint at step 12. It has: 0, 4, 8." in icl(*line, status=2).err
    earlier = load_run("run", step=8)
    assert earlier.results == [] and [each.measured for each in earlier.verdicts] == [None]
    with pytest.raises(UsageError, match="no results for step 8"):
        earlier.plot()

    again = fit(resume="run")
    assert again.step == 12 and again.results == load_run(tiny_run, step=12).results != []
    assert_same_weights("run", tiny_run)
    assert Path("run/evaluations/step-12/results.csv").exists()


def test_a_refusal_is_recorded_only_where_a_status_is_awaited(icl):
    leaking = [*LINE, "--model.mask=FullMask"]
    icl(*leaking, status=2)
    assert not Path("run").exists() and RunFolder("run").state() == "waiting"
    for line, state, reason in ((leaking, "leaks", "can see the answer"), ([*LINE, "--sed=1"], "failed", "sed")):
        RunFolder("run").await_run()
        icl(*line, status=2)
        assert RunFolder("run").state() == state and reason in RunFolder("run").read_record()["reason"]
    icl(*LINE, "--trainer.max_steps=1")
    assert RunFolder("run").state() == "finished"
    assert RunFolder("run").read_record()["reason"] == ""


def test_a_run_that_another_process_starts_after_the_plan_is_left_alone(icl, monkeypatch, tiny_run):
    def lock(folder, real=RunFolder.lock):
        shutil.copytree(tiny_run, "run")
        return real(folder)

    monkeypatch.setattr(RunFolder, "lock", lock)
    assert "Another process wrote" in icl(*LINE, status=2).err
    assert Path("run/run.json").read_text() == (tiny_run / "run.json").read_text()


def flip_a_bit_in_a_weight(content):
    at = content.index(weights("run")["read_out.weight"].numpy().tobytes())
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize("damage", [lambda content: content[:5000], lambda content: b"", flip_a_bit_in_a_weight])
def test_a_damaged_checkpoint_is_named(icl, tiny_run, damage):
    last = Path(shutil.copytree(tiny_run, "run")) / "checkpoints/last.ckpt"
    last.write_bytes(damage(last.read_bytes()))
    assert "last.ckpt is damaged" in icl("fit", "--resume=run", status=2).err
    assert "last.ckpt is damaged" in icl("eval", "run", status=2).err


@pytest.mark.parametrize("limit", [30_000, 4000], ids=["checkpoint", "logs"])
def test_a_full_disk_is_a_failure_that_keeps_the_last_checkpoint(icl, stop, tiny_run, limit):
    stop(5)
    before = snapshot("run/checkpoints")
    full = start(*LINE, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)))
    output = finish(full, 1)
    assert "Could not write" in output and "Traceback" not in output
    assert snapshot("run/checkpoints") == before
    icl(*LINE)
    assert_same_weights("run", tiny_run)


def test_a_refused_rename_is_not_swallowed(icl, monkeypatch):
    def replace(source, target, real=os.replace):
        if str(target).endswith(".ckpt"):
            raise PermissionError(13, "Permission denied")
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    assert "last.ckpt: Permission denied" in icl(*LINE, status=1).err
    assert not Path("run/results.csv").exists()


def test_two_processes_cannot_write_one_run():
    with RunFolder("run").lock():
        assert "Another process" in finish(start(*LINE), 2)
    assert not Path("run/recipe.yaml").exists()


@pytest.mark.parametrize("interval", [2, 50], ids=["by its loss", "by its weights"])
def test_a_diverged_run_fails_and_keeps_only_finite_weights(icl, interval):
    flags = ["--model.optimizer.adam_lr=1e30", "--checkpoints.every=1", f"--trainer.log_every_n_steps={interval}"]
    assert "diverged" in icl(*LINE, *flags, status=1).err
    assert all(tensor.isfinite().all() for tensor in weights("run").values())
    assert RunFolder("run").state() == "diverged"
    assert not Path("run/results.csv").exists()


def test_running_out_of_time_is_unfinished_and_resumable(icl, tiny_run):
    assert "stopped the run" in icl(*LINE, "--trainer.max_time=00:00:00:00", status=1).err
    icl(*LINE)
    assert_same_weights("run", tiny_run)


def test_logarithmic_checkpoints():
    schedule = CheckpointSchedule(keep_per_decade=3)
    assert list(filter(schedule.keeps, range(1001))) == [0, 1, 2, 5, 10, 22, 46, 100, 215, 464, 1000]


def test_a_run_starts_from_the_weights_of_another_and_any_kept_step_opens(icl, tiny_run):
    source = tiny_run / "checkpoints/step-8.ckpt"
    icl(*LINE, f"--init_from={source}", "--seed=1", "--checkpoints.keep_per_decade=1")
    assert RunFolder("run").kept_steps() == [0, 1, 10]
    torch.testing.assert_close(load_run("run", step=0).model.state_dict(), weights(tiny_run, "step-8"))
    assert "It has: 0, 1, 10, 12" in icl("eval", "run", "--step=3", status=2).err
    assert "do not fit" in icl("fit", "--recipe=tiny.yaml", "--init_from=run", "--model.width=8", status=2).err

"""Writes a sample of each format into the current folder, with the hooklog that is importable.

This is the record of how the samples were made, and a start for those of the next release.
"""

import copy
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from hooklog import Registry, Rule, Validator
from tests.released import programs


def write(name, state):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(json.dumps(state) + "\n")


def keep(source, target, *patterns):
    """Copy a checkpoint without the framework's pickles."""
    Path(target).mkdir(parents=True)
    for pattern in patterns:
        for path in Path(source).glob(pattern):
            shutil.copy(path, target)


def rules():
    def printed(*flags):
        return subprocess.check_output([sys.executable, "-m", "hooklog", "rules", *flags])

    for suffix in ("json", "toml"):
        text = printed("--config", "rules/team.toml", "--format", suffix)
        Path(f"rules/printed.{suffix}").write_bytes(text)
    for name in programs.PRESETS:
        write(f"presets/{name}.json", json.loads(printed("--preset", name, "--format", "json")))


def validator():
    registry = Registry({"on_batch": Rule.step_default(), "on_end": Rule.forbidden("too late")})
    Path("validator.pickle").write_bytes(pickle.dumps(Validator(registry, on_violation="warn"), 0))


def logbook():
    book = programs.plain_book([])
    with book.epoch("train"):
        programs.log_each_reduction(book, 100.0)
        book.end_step(512)
    with book.epoch("val"):
        book.log("error", 0.25, hook="validation_step")
    book.summary("best", 0.25)
    write("logbook/between-epochs.json", book.state_dict())
    book.begin_epoch("train")
    programs.log_each_reduction(book, 1.0, weight=3)
    book.end_step(1024)
    programs.log_each_reduction(book, 8.0)
    write("logbook/in-a-step.json", book.state_dict())
    book.close()

    book = programs.plain_book([])
    book.log("reward", 10, on_step=False, on_epoch=True, hook="training_step")
    book.end_step()
    write("logbook/no-epochs.json", book.state_dict())
    book.close()


def two_ranks(scratch):
    """Runs on each of two ranks."""
    programs.run_accelerate([], save_at={(0, 0): f"{scratch}/two-ranks"})
    rank = int(os.environ["RANK"])
    book = programs.plain_book([])
    with book.epoch("train"):
        book.log("x", [1.0, 5.0][rank], on_epoch=True, weight=[3, 1][rank], hook="training_step")
        book.end_step()
        write(f"logbook/rank-{rank}-of-2.json", book.state_dict())
        whole = book.state_dict(sync=True)
    if rank == 0:
        write("logbook/two-ranks-synced.json", whole)


def accelerate(scratch):
    places = {(0, 1): f"{scratch}/mid-epoch", (0, 3): f"{scratch}/last-batch"}
    programs.run_accelerate([], save_at=places)
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    subprocess.run([sys.executable, "-m", *launch, __file__, scratch], check=True)
    for name in ("mid-epoch", "last-batch", "two-ranks"):
        keep(f"{scratch}/{name}", f"accelerate/{name}", "hooklog_*.json")


def transformers(scratch):
    programs.make_transformers([], scratch, save_steps=2).train()
    for name in ("checkpoint-2", "checkpoint-4"):
        keep(f"{scratch}/{name}", f"transformers/{name}", "trainer_state.json", "*.safetensors")


def ignite():
    from ignite.engine import Events
    from ignite.handlers import Checkpoint

    engine, to_save = programs.make_ignite([])
    saved = []
    checkpoint = Checkpoint(
        to_save, lambda state, *_: saved.append(copy.deepcopy(state)), n_saved=None
    )
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), checkpoint)
    engine.add_event_handler(Events.EPOCH_COMPLETED(once=1), checkpoint)
    engine.run(range(4), max_epochs=2)
    write("ignite/mid-epoch.json", saved[0])
    write("ignite/epoch-completed.json", saved[1])


def run():
    from hooklog.runs import RunRecorder

    with RunRecorder("run") as recorder:
        programs.record_run(recorder)


if __name__ == "__main__" and "RANK" in os.environ:
    two_ranks(sys.argv[1])
elif __name__ == "__main__":
    rules()
    validator()
    logbook()
    run()
    ignite()
    write("keras/epoch-end.json", programs.run_keras([])[0])
    with tempfile.TemporaryDirectory() as folder:
        accelerate(folder)
        transformers(folder)

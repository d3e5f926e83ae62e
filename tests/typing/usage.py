"""Never run: `make lint` type-checks it, to show that hooklog keeps its users' types.

Under --strict a needless `type: ignore` is an error, so each one below pins a refusal.
"""

from typing import Any

import torch
from accelerate import Accelerator
from ignite.engine import Engine
from lightning.fabric import Fabric
from lightning.pytorch import LightningModule, Trainer
from transformers import Trainer as HuggingFaceTrainer
from typing_extensions import assert_type

from hooklog import Levels, Logbook, Record, Registry, Rule, Validator, guard
from hooklog.adapters import accelerate, fabric, ignite, keras, lightning, transformers
from hooklog.runs import RunRecorder, compare_runs
from hooklog.sinks import ConsoleSink

registry = Registry.preset("lightning")
assert_type(registry["training_step"], Rule)
assert_type(Validator(registry).resolve("training_step"), Levels)
Validator(registry, on_violation="ignore")  # type: ignore[arg-type]


@guard(registry)
class Loop:
    validator: Validator

    def __init__(self, size: int) -> None: ...

    def log(self, name: str, on_step: bool | None = None, on_epoch: bool | None = None) -> None: ...

    def training_step(self, batch: list[float]) -> float:
        return sum(batch)


assert_type(Loop(1).training_step([1.0]), float)
Loop("one")  # type: ignore[arg-type]

records: list[Record] = []
with (
    RunRecorder("run") as run,
    Logbook(registry, sinks=[records.append, ConsoleSink(), run]) as book,
):
    book.log("loss", torch.ones(()), weight=3)
    book.log("loss", 1.0, reduce="median")  # type: ignore[arg-type]
    book.log("loss", "text")  # type: ignore[arg-type]
    assert_type(book.read("loss").value, float)
assert_type(compare_runs("a", "b").ok, bool)


class Net(lightning.HookLogMixin, LightningModule):
    hooklog_on_violation = "warn"

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        with self.hook("on_rollout_end"):
            self.log("reward", batch.mean(), prog_bar=True)
        self.log("reward", 1.0, on_stpe=True)  # type: ignore[call-arg]
        return batch


assert_type(Net().current_epoch, int)
Trainer(callbacks=[lightning.Preflight()]).fit(Net())


class MyTrainer(transformers.HookLogMixin, HuggingFaceTrainer): ...


def adapters(trainer: MyTrainer, engine: Engine, callbacks: list[Any]) -> None:
    assert_type(trainer.logbook, Logbook)
    assert_type(keras.HookLog(callbacks).logbook, Logbook)
    assert_type(ignite.attach(engine), Logbook)
    assert_type(fabric.attach(Fabric()), Logbook)
    assert_type(accelerate.attach(Accelerator()), Logbook)

import itertools
import os

import pytest
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from torch.utils.data import DataLoader

from hooklog import LoggingForbiddenError, Registry
from tests.logbook.ranks import launch
from tests.recipes import kit

NAMES = (f"run{number}" for number in itertools.count())


class Model(BaseModel):
    """Keeps each batch's loss and size."""

    def __init__(self, book):
        super().__init__()
        self.weight = kit.weight()
        self.book, self.training_batches, self.other_batches = book, [], []

    def forward(self, x, mode):
        loss = (self.weight * x - 1).square().mean()
        if mode == "loss":
            self.training_batches.append((loss.item(), len(x)))
            return {"loss": loss}
        self.other_batches.append((loss.item(), len(x)))
        return [loss.item()] * len(x)


class Count(BaseMetric):
    default_prefix = "data"

    def process(self, data_batch, data_samples):
        self.results += data_samples

    def compute_metrics(self, results):
        return {"rows": len(results)}


class Losses(Hook):
    def __init__(self, book):
        self.book = book

    def after_train_iter(self, runner, batch_idx, data_batch, outputs):
        self.book.log("loss", outputs["loss"], on_epoch=True, weight=len(data_batch["x"]))

    def after_val_iter(self, runner, batch_idx, data_batch, outputs):
        self.book.log("loss", outputs[0], weight=len(outputs))

    after_test_iter = after_val_iter


def loader(rows):
    return DataLoader([{"x": x} for x in kit.samples(rows)], batch_size=2)


def build(folder, by_epoch, hooks=(), **options):
    """Epochs of three batches. By iterations, it validates after the third and the sixth."""
    recipe = kit.load("MMEngine")
    loop = {"max_epochs": 2} if by_epoch else {"max_iters": 6, "val_interval": 3}
    runner = recipe.ResumableRunner(
        Model(recipe.book),
        str(folder),
        train_dataloader=loader(5),
        train_cfg={"by_epoch": by_epoch, **loop},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}},
        **{f"{stage}_dataloader": loader(3) for stage in ("val", "test")},
        **{f"{stage}_evaluator": [Count()] for stage in ("val", "test")},
        val_cfg={},
        test_cfg={},
        default_hooks={
            "checkpoint": {"type": "CheckpointHook", "by_epoch": by_epoch, "interval": 1}
        },
        custom_hooks=[Losses(recipe.book), recipe.SaveLogbook(), *hooks],
        log_level="ERROR",
        log_processor={"by_epoch": by_epoch},
        experiment_name=next(NAMES),
        env_cfg={"mp_cfg": {}, "dist_cfg": {}},
        randomness={"seed": 0},
        **options,
    )
    return runner, recipe.records


@pytest.fixture(autouse=True)
def trust_own_checkpoints(monkeypatch):
    """MMEngine 0.10.7 stores objects that torch.load refuses by default."""
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")


def test_the_recipe_is_short_and_the_preset_has_every_hook():
    assert kit.lines_after_the_preset("MMEngine") <= 6
    assert set(Registry.preset("mmengine")) == set(Hook.stages)


def test_by_epochs_and_after_a_resume(tmp_path):
    runner, records = build(tmp_path, by_epoch=True)
    model, expected = runner.train(), kit.Expected("val")
    for epoch in range(2):
        for batch in model.training_batches[3 * epoch : 3 * epoch + 3]:
            expected.train_step(*batch)
        expected.end_epoch()
        expected.validation(model.other_batches[2 * epoch : 2 * epoch + 2], after_the_epoch=True)
    assert kit.points(records) == expected.points

    runner, records = build(tmp_path, True, resume=True, load_from=str(tmp_path / "epoch_1.pth"))
    runner.train()
    assert kit.points(records) == expected.points[5:]


def test_by_iterations_and_after_a_resume(tmp_path):
    runner, records = build(tmp_path / "whole", by_epoch=False)
    model, expected = runner.train(), kit.Expected("val")
    for half in range(2):
        for batch in model.training_batches[3 * half : 3 * half + 3]:
            expected.train_step(*batch)
        expected.validation(model.other_batches[2 * half : 2 * half + 2])
    expected.end_epoch()
    assert kit.points(records) == expected.points

    # The checkpoint is saved inside its step, whose value the resumed run therefore delivers.
    for done, first_point in ((2, 1), (4, 4)):
        checkpoint = str(tmp_path / "whole" / f"iter_{done}.pth")
        runner, records = build(tmp_path / "resumed", False, resume=True, load_from=checkpoint)
        runner.train()
        assert kit.points(records) == expected.points[first_point:]


def test_two_ranks_and_a_resume_in_mid_epoch(tmp_path):
    assert launch(two_ranks, tmp_path, size=2) == [0, 0]


def two_ranks(rank, folder):
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    runner, records = build(folder, by_epoch=False)
    model, expected = runner.train(), kit.Expected("val")
    training, validation = kit.joined(model.training_batches), kit.joined(model.other_batches)
    for half in range(2):
        for batch in training[3 * half : 3 * half + 3]:
            expected.train_step(*batch)
        expected.validation(validation[2 * half : 2 * half + 2])
    expected.end_epoch()
    kit.assert_on_first_rank(kit.points(records), expected.points)

    runner, records = build(folder, False, resume=True, load_from=str(folder / "iter_4.pth"))
    runner.train()
    kit.assert_on_first_rank(kit.points(records), expected.points[4:])


def test_loading_only_the_weights_starts_a_new_run(tmp_path):
    build(tmp_path, by_epoch=True)[0].train()
    runner, records = build(tmp_path, True, load_from=str(tmp_path / "epoch_2.pth"))
    runner.test()
    mean = kit.weighted_mean(runner.model.other_batches)
    assert kit.points(records) == [("test", 0, 0, "loss", mean)]


def test_a_late_call_is_refused(tmp_path):
    class Late(Hook):
        def after_train(self, runner):
            runner.model.book.log("late", 1)

    with pytest.raises(LoggingForbiddenError) as caught:
        build(tmp_path, True, [Late()])[0].train()
    assert caught.value.instead == "after_train_epoch"

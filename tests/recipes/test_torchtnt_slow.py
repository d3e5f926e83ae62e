import pytest
import torch
from torchtnt.framework import Callback, EvalUnit, PredictUnit, TrainUnit
from torchtnt.framework.callbacks.dcp_saver import DistributedCheckpointSaver
from torchtnt.framework.fit import fit
from torchtnt.framework.predict import predict

from hooklog import LoggingForbiddenError, Registry
from hooklog.testing import assert_covers
from tests.logbook.ranks import launch
from tests.recipes import kit

VALIDATION = (torch.arange(3) / 4).split(2)


class Loader:
    """Three batches, and a position that a checkpoint can hold."""

    def __init__(self):
        self.position = 0

    def __iter__(self):
        for batch in kit.samples(5).split(2)[self.position :]:
            self.position += 1
            yield batch
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Unit(TrainUnit, EvalUnit, PredictUnit):
    """Keeps each batch's loss and size. It logs the training's itself."""

    def __init__(self, recipe):
        super().__init__()
        self.log, self.training_batches, self.other_batches = recipe.book.log, [], []
        self.model = torch.nn.ParameterList([kit.weight()])
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.logbook_state = recipe.LogbookState()

    def loss(self, x, seen):
        loss = (self.model[0] * x - 1).square().mean()
        seen.append((loss.item(), len(x)))
        return loss

    def train_step(self, state, x):
        loss = self.loss(x, self.training_batches)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.log("loss", loss, on_epoch=True, weight=len(x), hook="train_step")

    def eval_step(self, state, x):
        return self.loss(x, self.other_batches), len(x)

    def predict_step(self, state, x):
        self.log("rows", len(x), reduce="sum", hook="predict_step")


class ValidationLoss(Callback):
    def on_eval_step_end(self, state, unit):
        loss, size = state.eval_state.step_output
        unit.log("loss", loss, weight=size)


def train(*callbacks, resume=None, **schedule):
    recipe, loader = kit.load("TorchTNT"), Loader()
    unit = Unit(recipe)
    if resume:
        DistributedCheckpointSaver.restore(str(resume), unit, train_dataloader=loader)
    hooked = recipe.hooked(ValidationLoss(), *callbacks)
    fit(unit, loader, VALIDATION, max_epochs=2, callbacks=hooked, **schedule)
    return unit, kit.points(recipe.records)


def checkpoint(folder, steps):
    (path,) = folder.glob(f"*_train_step_{steps}_*")
    return path


def test_the_recipe_is_short_and_the_preset_has_every_hook():
    assert kit.lines_after_the_preset("TorchTNT") <= 6
    assert_covers(Registry.preset("torchtnt"), Callback)


def test_by_epochs_and_after_a_resume(tmp_path):
    unit, points = train(DistributedCheckpointSaver(str(tmp_path), save_every_n_epochs=1))
    expected = kit.Expected("eval")
    for epoch in range(2):
        for batch in unit.training_batches[3 * epoch : 3 * epoch + 3]:
            expected.train_step(*batch)
        expected.end_epoch()
        expected.validation(unit.other_batches[2 * epoch : 2 * epoch + 2], after_the_epoch=True)
    assert points == expected.points
    assert train(resume=checkpoint(tmp_path, 3))[1] == expected.points[5:]


def test_validations_in_mid_epoch_and_a_resume_there(tmp_path):
    schedule = {"evaluate_every_n_steps": 2, "evaluate_every_n_epochs": None}
    saver = DistributedCheckpointSaver(str(tmp_path), save_every_n_train_steps=1)
    unit, points = train(saver, **schedule)
    expected = kit.Expected("eval")
    for done, batch in enumerate(unit.training_batches, 1):
        expected.train_step(*batch)
        if done % 2 == 0:
            expected.validation(unit.other_batches[done - 2 : done])
        if done % 3 == 0:
            expected.end_epoch()
    assert points == expected.points

    # The checkpoint is saved inside its step, whose value the resumed run therefore delivers.
    for done, first_point in ((1, 0), (3, 3), (5, 7)):
        assert (
            train(resume=checkpoint(tmp_path, done), **schedule)[1] == expected.points[first_point:]
        )


def test_two_ranks_and_a_resume_in_mid_epoch(tmp_path):
    assert launch(two_ranks, tmp_path, size=2) == [0, 0]


def two_ranks(rank, folder):
    unit, points = train(DistributedCheckpointSaver(str(folder), save_every_n_train_steps=4))
    training, validation = kit.joined(unit.training_batches), kit.joined(unit.other_batches)
    expected = kit.Expected("eval")
    for epoch in range(2):
        for batch in training[3 * epoch : 3 * epoch + 3]:
            expected.train_step(*batch)
        expected.end_epoch()
        expected.validation(validation[2 * epoch : 2 * epoch + 2], after_the_epoch=True)
    kit.assert_on_first_rank(points, expected.points)
    kit.assert_on_first_rank(train(resume=checkpoint(folder, 4))[1], expected.points[5:])


def test_a_units_value_lands_in_the_stage_of_the_hook_that_it_names():
    class Early(Unit):
        def on_eval_start(self, state):  # before any callback hears of the evaluation
            self.log("early", 1, hook="on_eval_start")

    recipe = kit.load("TorchTNT")
    fit(Early(recipe), Loader(), VALIDATION, max_epochs=2, callbacks=recipe.hooked())
    points = [point for point in kit.points(recipe.records) if "early" in point]
    assert points == [("eval", 0, 2, "early", 1), ("eval", 1, 5, "early", 1)]


def test_a_prediction_with_no_callbacks():
    recipe = kit.load("TorchTNT")
    predict(Unit(recipe), VALIDATION, callbacks=recipe.hooked())
    assert kit.points(recipe.records) == [("predict", 0, 0, "rows", 3)]


def test_a_late_call_is_refused():
    class Late(Callback):
        def on_train_end(self, state, unit):
            unit.log("late", 1)

    with pytest.raises(LoggingForbiddenError) as caught:
        train(Late())
    assert caught.value.instead == "on_train_epoch_end"

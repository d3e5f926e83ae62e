import pytest
import torch
from skorch.callbacks import Callback, EarlyStopping
from skorch.dataset import Dataset
from skorch.helper import predefined_split

from hooklog import LoggingForbiddenError, Registry
from hooklog.testing import assert_covers
from tests.recipes import kit


class Losses(Callback):
    def __init__(self, book):
        self.book, self.read = book, []

    def on_batch_end(self, net, batch, training, loss, **kwargs):
        self.book.log("loss", loss, on_epoch=True, weight=len(batch[0]))

    def on_epoch_end(self, net, **kwargs):
        if net.train_split:
            self.read.append(self.book.read("loss", stage="valid").value)


def rows(count):
    return Dataset(torch.arange(count).view(-1, 1) / 4, torch.ones(count, 1))


def fit(recipe, *callbacks, epochs=2, **options):
    torch.manual_seed(0)
    defaults = {"train_split": predefined_split(rows(3)), "batch_size": 2, "verbose": 0}
    net = recipe.LoggedNet(
        torch.nn.Linear(1, 1), torch.nn.MSELoss, max_epochs=epochs, **defaults | options
    )
    return net.set_params(callbacks=list(callbacks)).fit(rows(5))


def from_history(history):
    expected = kit.Expected("valid")
    for epoch in history:
        training, validation = (
            [(b[f"{s}_loss"], b[f"{s}_batch_size"]) for b in epoch["batches"] if f"{s}_loss" in b]
            for s in ("train", "valid")
        )
        for batch in training:
            expected.train_step(*batch)
        if validation:
            expected.validation(validation)
        expected.end_epoch()
    return expected.points


def test_the_recipe_is_short_and_the_preset_has_every_hook():
    assert kit.lines_after_the_preset("skorch") <= 6
    assert_covers(Registry.preset("skorch"), Callback)


def test_values_are_those_of_skorchs_history():
    recipe = kit.load("skorch")
    net = fit(recipe, losses := Losses(recipe.book))
    assert len(recipe.records) == 10
    assert kit.points(recipe.records) == from_history(net.history)
    assert losses.read == pytest.approx(net.history[:, "valid_loss"])


def test_with_no_validation_and_an_optimizer_that_repeats_the_backward_pass():
    recipe = kit.load("skorch")
    net = fit(recipe, Losses(recipe.book), train_split=None, optimizer=torch.optim.LBFGS)
    assert len(recipe.records) == 8
    assert kit.points(recipe.records) == from_history(net.history)


def test_early_stopping_and_a_further_fit():
    recipe = kit.load("skorch")
    stop = EarlyStopping(patience=1, threshold=100, threshold_mode="abs")  # by KeyboardInterrupt
    net = fit(recipe, Losses(recipe.book), stop, epochs=5)
    assert len(net.history) == 2
    net.partial_fit(rows(5), epochs=1)
    assert kit.points(recipe.records) == from_history(net.history)


def test_a_resumed_run_goes_on_as_the_whole_one(tmp_path):
    whole, first, second = (kit.load("skorch") for _ in range(3))
    expected = from_history(fit(whole, Losses(whole.book), epochs=3).history)
    options = {"monitor": None, "dirname": str(tmp_path)}
    fit(first, Losses(first.book), first.Save(**options), epochs=1)
    fit(second, Losses(second.book), second.resume(second.Save(**options)), epochs=2)
    assert kit.points(first.records + second.records) == expected


def test_a_late_call_is_refused():
    recipe = kit.load("skorch")

    class Late(Callback):
        def on_train_end(self, net, **kwargs):
            recipe.book.log("late", 1)

    with pytest.raises(LoggingForbiddenError) as caught:
        fit(recipe, Late())
    assert caught.value.instead == "on_epoch_end"

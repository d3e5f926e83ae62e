"""`preflight` on a home-made trainer. Each verdict is held against what the run then does."""

import math
import pickle
import warnings

import pytest

from hooklog import HookLogError, HookLogWarning, Logbook, Registry, RuleError, Stage, Validator
from hooklog._preflight import PreflightError, preflight


def rules():
    stages = {
        "train": Stage(begin="before_epoch", step="after_batch", end="after_epoch"),
        "val": Stage(step="eval_batch", end="after_eval"),
    }
    return Registry.from_stages(stages, before="before_run", after="after_run")


class Trainer:
    def __init__(self, *callbacks, **options):
        self.callbacks = list(callbacks)
        self.book = Logbook(rules(), **options)

    def log(self, name, value, on_step=None, on_epoch=None):
        self.book.log(name, value, on_step=on_step, on_epoch=on_epoch)

    def call(self, hook):
        with self.book.hook(hook):
            for callback in self.callbacks:
                method = getattr(callback, hook, None)
                if method is not None:
                    method(self)

    def fit(self):
        for hook in self.book.validator.registry:
            self.call(hook)


class Losses:
    def after_batch(self, trainer):
        trainer.log("loss", 1.0, on_epoch=True)
        trainer.log("lr", 0.1, on_epoch=False)

    def eval_batch(self, trainer):
        trainer.book.log("error", 1.0)


class Late:
    def after_run(self, trainer):
        trainer.log("best", 1.0)

    def after_epoch(self, trainer):
        trainer.book.log("norm", 1.0, on_step=True)


def check(trainer, callbacks=None):
    """The text of each error, and of each warning."""
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always", HookLogWarning)
        try:
            preflight(trainer.book, trainer, trainer.callbacks if callbacks is None else callbacks)
            errors = []
        except PreflightError as error:
            errors = [text for _, text in error.problems]
    return errors, [str(it.message) for it in heard]


def test_one_error_has_the_faulty_calls_and_the_monitors():
    trainer = Trainer(Losses(), Late())
    trainer.book.monitor("eror", stage="val")
    with pytest.raises(PreflightError) as caught:
        preflight(trainer.book, trainer, trainer.callbacks)
    error = pickle.loads(pickle.dumps(caught.value))
    assert [code for code, _ in error.problems] == ["HL001", "HL002", "HL006"]
    assert "Did you mean `error`" in str(error) and "test_preflight.py" in str(error)


@pytest.mark.parametrize(
    ("key", "stage"),
    [
        ("error", "val"),
        ("loss_epoch", "train"),
        ("loss", "train"),
        ("ppl", "val"),
        ("root_epoch", "train"),
    ],
)
def test_a_sound_monitor_passes_in_silence(key, stage):
    trainer = Trainer(Losses())
    if key == "ppl":
        trainer.book.derive("ppl", math.exp, "error")
    if key == "root_epoch":
        trainer.book.derive("root", math.sqrt, "loss")
    monitor = trainer.book.monitor(key, stage=stage)
    assert check(trainer) == ([], [])
    trainer.fit()
    assert monitor.best is not None


@pytest.mark.parametrize(
    ("key", "stage", "words"),
    [
        ("eror", "val", "Did you mean `error`"),
        ("error", "train", "Pass stage='val'"),
        ("lr", "train", "Losses.after_batch logs for each step only"),
        ("ppl", "train", "which nothing logs"),
    ],
)
def test_a_monitor_that_the_run_fails_on_is_refused_with_its_cause(key, stage, words):
    trainer = Trainer(Losses())
    trainer.book.derive("ppl", math.exp, "error")
    trainer.book.monitor(key, stage=stage)
    (error,), said = check(trainer)
    assert (words in error, said) == (True, [])
    with pytest.raises(HookLogError, match=key):
        trainer.fit()


def test_opposite_modes_are_a_warning():
    trainer = Trainer(Losses())
    trainer.book.monitor("error", stage="val", patience=2)
    trainer.book.monitor("error", stage="val", mode="max")
    errors, (said,) = check(trainer)
    assert (errors, said[:5]) == ([], "HL013")


def test_a_key_that_is_logged_only_under_a_condition_is_a_warning():
    class Sometimes:
        def after_eval(self, trainer):
            if trainer.book.read("lr").value > 1:
                trainer.log("score", 1.0)
            if trainer.book.read("lr").value < 1:
                trainer.log("known", 1.0)  # hooklog: ignore[HL006]

    trainer = Trainer(Losses(), Sometimes())
    trainer.book.monitor("score", stage="val")
    trainer.book.monitor("known", stage="val")
    errors, (said,) = check(trainer)
    assert (errors, "Sometimes.after_eval logs only under a condition" in said) == ([], True)
    with pytest.raises(HookLogError, match="score"):
        trainer.fit()


def test_a_condition_around_a_whole_epoch_is_none_for_its_keys():
    class Rarely(Trainer):
        def fit(self, epoch):
            if epoch % 10 == 0:
                with self.book.hook("after_eval"):
                    self.book.log("score", 1.0)

    trainer = Rarely()
    trainer.book.monitor("score", stage="val")
    assert check(trainer) == ([], [])


class Limited(Trainer):
    def fit(self, rows):
        with self.book.hook("eval_batch"):
            for index, row in enumerate(rows):
                if row is None:
                    continue
                if index > 100:
                    break
                self.book.log("score", row)


class ByHand(Trainer):
    def fit(self, epoch, rows):
        if epoch % 10 == 0:
            self.book.begin_epoch("val")
            self.book.log("score", 1.0)
            if rows:
                self.book.log("best", 1.0)
            self.book.end_epoch()


def test_leaving_out_some_batches_is_no_condition():
    trainer = Limited()
    trainer.book.monitor("score", stage="val")
    assert check(trainer) == ([], [])


def test_a_condition_within_an_epoch_that_is_begun_by_hand_is_one():
    trainer = ByHand()
    trainer.book.monitor("score", stage="val")
    trainer.book.monitor("best", stage="val")
    errors, (said,) = check(trainer)
    assert (errors, "`best`, which ByHand.fit logs only under a condition" in said) == ([], True)


def test_a_key_is_followed_through_a_logging_method_that_renames_it():
    class Prefixing(Trainer):
        def log(self, name, value, on_step=None, on_epoch=None):
            self.book.log(f"net/{name}", value, on_step=on_step, on_epoch=on_epoch)

    trainer = Prefixing(Losses())
    trainer.book.monitor("net/loss_epoch", stage="train")
    assert check(trainer) == ([], [])
    trainer.book.monitor("loss_epoch", stage="train")
    assert "Did you mean `net/loss_epoch`" in check(trainer)[0][0]


def test_a_metric_object_feeds_a_monitor_from_a_training_step():
    class Count:
        def compute(self):
            return 1.0

        def reset(self):
            pass

    class Counting:
        def __init__(self):
            self.count = Count()

        def after_batch(self, trainer):
            trainer.log("count", self.count)

    trainer = Trainer(Counting())
    monitor = trainer.book.monitor("count", stage="train")
    assert check(trainer) == ([], [])
    trainer.fit()
    assert monitor.best == 1.0


class Helper:
    def run(self, trainer):
        trainer.log("score", 1.0)


class Delegating:
    def __init__(self):
        self.helper = Helper()

    def after_eval(self, trainer):
        self.helper.run(trainer)


class Scoring:
    def after_eval(self, trainer):
        trainer.log("score", 1.0)


class Part:
    def report(self):
        self.book.log("score", 1.0)


class Whole:
    def after_eval(self, trainer):
        trainer.part.report()


@pytest.mark.parametrize(("callback", "given"), [(Delegating, None), (Scoring, []), (Whole, None)])
def test_code_that_is_not_read_makes_a_missing_key_a_warning(callback, given):
    trainer = Trainer(callback())
    if callback is Whole:
        trainer.part = Part()
        trainer.part.book = trainer.book
    trainer.book.monitor("score", stage="val")
    errors, (said,) = check(trainer, given)
    assert (errors, "seems to" in said) == ([], True)
    trainer.fit()


GLOBAL_BOOK = Logbook(rules())


class Model:
    def forward(self):
        GLOBAL_BOOK.log("score", 1.0, hook="eval_batch")


def test_so_does_a_model_that_logs_to_a_global_logbook():
    trainer = Trainer(Losses())
    trainer.book, trainer.model = GLOBAL_BOOK, Model()
    trainer.book.monitor("score", stage="val")
    errors, (said,) = check(trainer)
    assert (errors, "seems to" in said) == ([], True)


def test_the_trainers_own_loop_and_a_callback_that_holds_it_are_checked():
    class Holding:
        def attach(self, trainer):
            self.trainer = trainer

        def before_run(self):
            self.trainer.log("size", 1.0)

    class Looping(Trainer):
        def fit(self):
            with self.book.hook("after_run"):
                self.book.log("best", 1.0)

    trainer = Looping(Holding())
    trainer.callbacks[0].attach(trainer)
    errors, _ = check(trainer)
    assert [("before_run" in it, "after_run" in it) for it in errors] == [(1, 0), (0, 1)]


def test_hooks_may_be_given_the_logbook_in_place_of_the_trainer():
    class Giving:
        def __init__(self):
            self.book, self.callbacks = Logbook(rules()), [Taking()]

        def call(self, hook):
            with self.book.hook(hook):
                for callback in self.callbacks:
                    getattr(callback, hook)(self.book)

    class Taking:
        def eval_batch(self, book):
            book.log_dict({"error": 1.0})

        def after_run(self, book):
            book.log("best", book.read("error").value)

    trainer = Giving()
    trainer.book.monitor("eror", stage="val")
    (call, monitor), said = check(trainer)
    assert ("HL001" in call, "Did you mean `error`" in monitor, said) == (True, True, [])


def test_a_trainer_may_introduce_itself_to_its_callbacks_and_check_itself():
    class Careful(Trainer):
        def __init__(self, *callbacks):
            super().__init__(*callbacks)
            for callback in callbacks:
                callback.owner = self

        def fit(self):
            self.book.monitor("eror", stage="val")
            preflight(self.book, self, self.callbacks)

    with pytest.raises(PreflightError, match="Did you mean `error`"):
        Careful(Losses()).fit()


def test_what_need_not_raise_is_a_warning():
    class Unsure:
        def after_run(self, trainer):
            if math.isnan(trainer.book.read("loss")):
                trainer.log("failed", 1.0)

        def after_epcoh(self, trainer):
            trainer.log("x", 1.0)

        def before_run(self, trainer):
            trainer.log("x", 1.0)  # hooklog: ignore[HL001]

    errors, (dead, unsure) = check(Trainer(Unsure()))
    assert (errors, "`after_epoch`" in dead, "HL001" in unsure) == ([], True, True)
    errors, said = check(Trainer(Late(), on_violation="warn"))
    assert (errors, len(said)) == ([], 2)


def test_a_trainer_with_a_validator_and_a_logging_method_of_another_name():
    class Recording:
        def __init__(self):
            self.validator = Validator(rules())
            self._modules = ["a list, unlike torch's"]

        def record(self, name, value, on_step=None, on_epoch=None):
            self.validator.resolve_current(on_step, on_epoch)

        def after_run(self):
            self.record("best", 1.0)

        def after_epoch(self):
            self.record("norm", 1.0, True)

    with pytest.raises(PreflightError) as caught:
        preflight(rules(), Recording(), log="record")
    assert [code for code, _ in caught.value.problems] == ["HL001", "HL002"]
    with pytest.raises(RuleError, match="`Recording` has no method 'log'"):
        preflight(rules(), Recording())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("lightning", Trainer()), "pass a Registry or a Logbook"),
        ((rules(), Trainer), "the class `Trainer`"),
        ((rules(), Trainer(), [Late]), "the class `Late`"),
        ((rules(), Trainer(), Late()), "pass a list of callbacks"),
        ((rules(), Trainer(), {"late": Late()}), "pass a list of callbacks"),
    ],
)
def test_an_argument_with_which_nothing_would_be_checked_is_refused(arguments, words):
    with pytest.raises(RuleError, match=words):
        preflight(*arguments)

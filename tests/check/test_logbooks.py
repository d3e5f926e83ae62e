"""Calls on a Logbook, in home-made trainers and in the adapters' callbacks."""

import inspect
import textwrap
import typing

import pytest

from hooklog import HookLogError, Logbook, Reduce
from hooklog._check.frameworks import LOGBOOK
from tests.check.harness import assert_as_marked, found, skipped

RULES = """from hooklog import Logbook, Registry, Stage, Validator
RULES = Registry.from_stages(
    {
        "train": Stage("before_epoch", ["batch"], "after_epoch"),
        "val": Stage(begin="before_eval", step="batch", end="after_eval"),
    },
    after="after_run",
)
RULES.register("rollout", "epoch-only")
"""
CALLS = [
    'with book.hook("after_run"): book.log("x", 1)  # HL001',
    'with book.hook("after_epoch"): book.log("x", 1)',
    'with book.hook("rollout"): book.log_dict({"x": 1}, on_step=True)  # HL002',
    'book.log("x", 1, hook="after_run")  # HL001',
    'book.log("x", 1, hook="after_rum")  # HL010',
    'with book.hook("rollout"): book.log("x", 1, reduce="avg")  # HL010',
    'with book.hook("rollout"): book.log("x", 1, reduce="nanmean", weight=2, sync=False)',
    'with book.hook("rollout"): book.log("x", 1, True)  # HL010',
    'with book.hook("rollout"): book.log("x", 1, prog_bar=True)  # HL010',
    'with book.hook("rollout"): book.log("x", "1")  # HL010',
    'with book.hook("rollout"): book.log("x", {"a": 1})  # HL010',
    'with book.hook("rollout"): book.log("x")  # HL010',
]


@pytest.mark.parametrize("call", CALLS)
def test_the_checker_and_a_real_logbook_refuse_the_same_calls(call, tmp_path):
    code = f"{RULES}book = Logbook(RULES)\n{call}"
    assert_as_marked(tmp_path, {"loop.py": code})
    if "# HL" in call:
        with pytest.raises((HookLogError, TypeError)):
            exec(code, {})
    else:
        exec(code, {})


def test_the_data_has_the_logbooks_parameters_and_reductions():
    for name, method in LOGBOOK.log.items():
        parameters = inspect.signature(getattr(Logbook, name)).parameters
        assert ["self", *method.positional, *method.keywords] == list(parameters)
    assert set(LOGBOOK.reductions.names) == set(typing.get_args(Reduce))


def test_a_hook_of_several_stages_has_a_rule_in_each(tmp_path):
    code = f"""{RULES}book = Logbook(Validator(RULES))
with book.hook("batch", stage="train"): book.log("x", 1, on_step=False)  # HL003
with book.hook("batch", stage="val"): book.log("x", 1, on_step=False)
with book.hook("batch"): book.log("x", 1, on_step=False)
"""
    assert_as_marked(tmp_path, {"loop.py": code})
    assert skipped(tmp_path, {}) == [("call", 13, "the stage that `batch` runs in is not known")]


def test_a_trainers_logbook_is_followed_into_its_callbacks(tmp_path):
    files = {
        "rules.py": RULES,
        "trainer.py": """
            from hooklog import Logbook
            from rules import RULES
            class Trainer:
                def __init__(self):
                    self.book = Logbook(RULES, sinks=[print])
                def log(self, name, value, **options):
                    self.book.log(name, value, **options)
                def fit(self):
                    with self.book.hook("after_run"):
                        self.book.log("x", 1)  # HL001
        """,
        "callbacks.py": """
            from trainer import Trainer
            class Saver:
                def after_run(self, trainer: "Trainer"):
                    trainer.book.log("x", 1)  # HL001
                def after_epoch(self, trainer: Trainer):
                    trainer.log("x", 1, on_step=True)  # HL002
                def after_eval(self, trainer):
                    trainer.book.log("x", 1, on_step=True)
        """,
    }
    assert_as_marked(tmp_path, files)
    assert [(what, line) for what, line, _ in skipped(tmp_path, {})] == [("call", 9)]
    settings = '[check]\nbases = ["trainer.Trainer"]\ncallbacks = ["callbacks.Saver"]\n'
    settings += '[hooks]\nafter_eval = "epoch-only"'
    assert ("callbacks.py", 9, "HL002") in found(tmp_path, {"hooklog.toml": settings})


def test_a_hook_that_another_file_registers_is_known(tmp_path):
    files = {
        "rules.py": RULES + "book = Logbook(RULES)",
        "a.py": 'from rules import book\nbook.log("x", 1, hook="mine", on_step=True)  # HL002',
        "b.py": 'from rules import RULES\nRULES.register("mine", "epoch-only")',
    }
    assert_as_marked(tmp_path, files)


@pytest.mark.parametrize("line", ["for it in names: RULES.register(it, rule)", "RULES = make()"])
def test_a_registry_that_cannot_be_read_leaves_its_calls_skipped(line, tmp_path):
    code = f'{RULES}{line}\ndef run():\n    Logbook(RULES).log("x", 1, hook="mine")'
    assert found(tmp_path, {"loop.py": code}) == []
    assert skipped(tmp_path, {}) == [("call", 12, "its rules cannot be read from the source")]


def test_a_logbook_without_rules_has_only_its_arguments_checked(tmp_path):
    code = f"""{RULES}def train(rows):
    book = Logbook()
    for row in rows:
        book.log("x", row, on_step=False, on_epoch=True)
        book.log("x", row, reduction="sum")  # HL010
"""
    assert_as_marked(tmp_path, {"loop.py": code})
    assert skipped(tmp_path, {}) == []


def test_a_call_that_asks_first_is_not_reported(tmp_path):
    code = f"""{RULES}book = Logbook(RULES)
def after_run():
    if book.validator.can_log():
        book.log("x", 1)
"""
    assert found(tmp_path, {"loop.py": code}) == []


ADAPTERS = {
    "transformers": """
        from transformers import Trainer, TrainerCallback
        from hooklog.adapters.transformers import HookLogMixin
        class Mine(HookLogMixin, Trainer):
            def evaluate(self, *args):
                self.logbook.log("x", 1, on_step=True)  # HL002
                self.log({"x": 1})
        class Score(TrainerCallback):
            def on_train_end(self, args, state, control, logbook, **kwargs):
                logbook.log("x", 1)  # HL001
            def on_log(self, args, state, control, **kwargs):
                kwargs["logbook"].log("x", 1)  # HL001
            def on_step_end(self, args, state, control, logbook, **kwargs):
                logbook.log("x", 1)
    """,
    "keras": """
        import keras
        from hooklog.adapters.keras import HookLog
        class Score(keras.callbacks.Callback):
            def on_train_end(self, logs=None):
                hooks.logbook.log("x", 1)  # HL001
            def on_epoch_end(self, epoch, logs=None):
                self.logbook.log("x", 1, on_step=True)  # HL002
            def on_test_end(self, logs=None):
                hooks.logbook.log("x", 1)
        hooks = HookLog([Score()])
    """,
    "fabric": """
        from hooklog.adapters.fabric import attach
        class Score:
            def on_train_end(self):
                book.log("x", 1)  # HL001
        book = attach(fabric)
    """,
    "accelerate": """
        from hooklog.adapters.accelerate import attach
        def main(accelerator):
            book = attach(accelerator)
            with accelerator.accumulate(), book.hook("eval_step"):
                book.log("x", 1, on_step=True)  # HL002
    """,
    "ignite": """
        from hooklog.adapters.ignite import attach
        book = attach(engine)
        book.log("x", 1, hook="interrupt")  # HL001
    """,
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapters_logbook_has_the_adapters_preset(name, tmp_path):
    assert_as_marked(tmp_path, {"train.py": ADAPTERS[name]})


def test_a_project_with_rules_of_its_own_is_not_held_to_the_preset(tmp_path):
    code = textwrap.dedent(ADAPTERS["transformers"])
    code += "from hooklog import Registry\ntrainer.hooklog_registry = Registry(make())"
    assert found(tmp_path, {"train.py": code}) == []
    assert [what for what, _, _ in skipped(tmp_path, {})].count("class") == 2


def test_another_librarys_logbook_is_left_alone(tmp_path):
    code = textwrap.dedent(ADAPTERS["transformers"]).replace("hooklog.adapters", "library")
    assert found(tmp_path, {"train.py": code}) == []


def test_a_keras_project_that_makes_a_registry_is_not_held_to_the_preset(tmp_path):
    code = textwrap.dedent(ADAPTERS["keras"]).replace("[Score()]", "[Score()], registry=rules")
    code = "from hooklog import Registry\nrules = Registry(make())" + code
    assert found(tmp_path, {"train.py": code}) == []
    assert "its own registry" in skipped(tmp_path, {})[0][2]


def test_a_logbook_that_is_given_to_a_constructor_has_its_arguments_checked(tmp_path):
    code = """
    from hooklog import Logbook
    class Loop:
        def __init__(self, book: Logbook):
            self.book = book
        def run(self):
            self.book.log({"x": 1})  # HL010
    """
    assert_as_marked(tmp_path, {"loop.py": code})

"""Calls on a Logbook, in home-made trainers and in the adapters' callbacks."""

import inspect
import textwrap
import typing

import pytest

from hooklog import HookLogError, Logbook, Reduce
from hooklog._check.frameworks import LOGBOOK
from tests.check.harness import assert_as_marked, found, result, skipped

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


PLAIN_LOOP = """import math, library
from hooklog import Logbook
def main(train, val):
    with Logbook() as book:
        book.derive("ppl", math.exp, "error")
        {}
        for epoch in range(2):
            for index, batch in enumerate(book.steps(train)):
                book.log("loss", batch, on_epoch=True)
                book.log("lr", batch, on_epoch=False)
                book.log("norm", batch)
                book.log("samples", 1, reduce="rate", on_epoch=True)
                if index % 100 == 0:
                    evaluate(book, val)
def evaluate(book, val):
    with book.epoch("val"), book.timer("decode"):
        book.log("error", val[0], reduce="finitemean")
    for batch in book.steps(val, "test"):
        book.log("score", batch)
"""


def run_plain_loop(line):
    names = {}
    exec(PLAIN_LOOP.format(line).replace(", library", "").replace("library.watch", "id"), names)
    names["main"]([1.0, 2.0], [3.0])


def in_a_plain_loop(folder, line):
    said = result(folder, {"loop.py": PLAIN_LOOP.format(line)})
    assert [it.what for it in said.skips] in ([], ["monitor"])
    return [f"{it.code} {it.message}" for it in said.findings], [it.reason for it in said.skips]


@pytest.mark.parametrize(
    ("key", "stage"),
    [
        ("loss", "train"),
        ("loss_epoch", "train"),
        ("error", "val"),
        ("ppl", "val"),
        ("score", "test"),
        ("time/step", "test"),
        ("time/data", "test"),
        ("time/decode", "val"),
    ],
)
def test_a_logbooks_sound_monitor_is_judged(key, stage, tmp_path):
    assert in_a_plain_loop(tmp_path, f"book.monitor({key!r}, stage={stage!r})") == ([], [])
    assert [what for what, _ in result(tmp_path, {}).judged].count("monitor") == 1
    run_plain_loop(f"book.monitor({key!r}, stage={stage!r})")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('book.monitor("eror", stage="val", min_delta=0.1)', "Did you mean `error`"),
        ('book.monitor(key="iou", stage="val")', "which nothing logs"),
        ('book.monitor("time/encode", stage="val")', "Did you mean `time/decode`"),
        ('book.monitor("lr", stage="train")', "for each step only"),
        ('book.monitor("time/step", stage="train")', "for each step only"),
        ('book.monitor("loss", stage="val")', "main logs in stage `train`"),
        ('library.watch(book); book.monitor("eror", stage="val")', "Did you mean `error`"),
    ],
)
def test_a_logbooks_monitor_that_gets_no_value_is_reported(line, words, tmp_path):
    (finding,), skips = in_a_plain_loop(tmp_path, line)
    assert (finding[:5], words in finding, skips) == ("HL006", True, [])
    with pytest.raises(HookLogError, match="for its monitor"):
        run_plain_loop(line)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('book.monitor(train.key, stage="val")', "only known at run time"),
        ('book.monitor("error", **train.options)', "only known at run time"),
        ('train.book.monitor("error", stage="val")', "logbook that it belongs to"),
        ('book.monitor("norm", stage="train")', "metric object"),
        ('library.watch(book); book.monitor("iou", stage="val")', "code that was not read"),
        ('book.log_dict(train.scores); book.monitor("iou", stage="val")', "computed at run time"),
    ],
)
def test_a_logbooks_monitor_that_cannot_be_judged_is_skipped(line, words, tmp_path):
    findings, (reason,) = in_a_plain_loop(tmp_path, line)
    assert (findings, words in reason) == ([], True)


@pytest.mark.parametrize(
    "opening",
    [
        'book.begin_epoch("val")\n    if True:',
        'for _ in zip(book.steps(data, "val"), data):',
        "with validation():",
    ],
)
def test_an_epoch_that_begins_out_of_sight_leaves_the_stage_open(opening, tmp_path):
    code = f"""import contextlib, hooklog
@contextlib.contextmanager
def validation():
    with book.epoch("val"):
        yield
book = hooklog.Logbook()
book.monitor("error", stage="val")
for batch in book.steps(data):
    {opening}
        book.log("error", 1)
"""
    assert (found(tmp_path, {"loop.py": code}), skipped(tmp_path, {})) == ([], [])


def test_a_trainers_monitor_is_held_against_the_stages_of_its_hooks(tmp_path):
    code = f"""{RULES}class Trainer:
    def __init__(self):
        self.book = Logbook(RULES)
        self.book.monitor("error", stage="val")
        self.book.monitor("error", stage="train")  # HL006
        self.book.monitor("eror", stage="val")  # HL006
    def after_eval(self):
        self.book.log("error", 1)
    def after_run(self):
        with self.book.timer("saving"): ...
"""
    assert_as_marked(tmp_path, {"loop.py": code})


def test_a_library_that_any_method_gives_the_logbook_may_log_the_key(tmp_path):
    code = f"""{RULES}import hooklog, library
@hooklog.guard(RULES)
class Trainer:
    def __init__(self):
        self.notes = Logbook(RULES)
        self.notes.monitor("iou", stage="val")
    def after_eval(self):
        self.notes.log("error", 1)
    def prepare(self):
        library.watch(self.notes)
"""
    assert found(tmp_path, {"loop.py": code}) == []


def test_opposite_modes_are_reported_for_one_logbook_only(tmp_path):
    code = """from hooklog import Logbook
with Logbook() as book, Logbook() as other:
    book.monitor("error", stage="val", patience=3)
    book.monitor("error", stage="val", mode="max")  # HL013
    other.monitor("error", stage="val", mode="max")
    if flag:
        book.monitor("error", stage="test", mode="max")
    else:
        book.monitor("error", stage="test")
def evaluate():
    book.log("error", 1)
"""
    assert_as_marked(tmp_path, {"loop.py": code})
    assert skipped(tmp_path, {}) == []


def test_a_callback_gets_the_trainer_also_when_the_bases_are_a_librarys(tmp_path):
    code = f"""{RULES}from library import Base, Callback
class Trainer(Base):
    def __init__(self):
        self.book = Logbook(RULES)
        self.book.monitor("of_the_library", stage="val")
class Scores(Callback):
    def after_eval(self, trainer):
        trainer.book.log("error", 1)
    def after_run(self, trainer):
        trainer.book.log("best", 1)  # HL001
"""
    settings = '[hooks]\nafter_run = "forbidden"\nafter_eval = "epoch-only"\n'
    settings += '[check]\nbases = ["library.Base"]\ncallbacks = ["library.Callback"]'
    assert_as_marked(tmp_path, {"loop.py": code, "hooklog.toml": settings})
    ((what, _, reason),) = skipped(tmp_path, {})
    assert (what, "a base of `Trainer`" in reason) == ("monitor", True)


def test_can_log_excuses_only_a_forbidden_call_under_a_condition(tmp_path):
    code = """from hooklog import Logbook, Registry
book = Logbook(Registry({"end": "epoch-only", "done": "forbidden"}))
if book.validator.can_log("done"):
    book.log("a", 1, hook="done")
if book.validator.can_log("end"):
    book.log("b", 1, hook="end", on_step=True)  # HL002
book.log("c", 1, hook="done")  # HL001
"""
    assert_as_marked(tmp_path, {"train.py": code})

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from hooklog import HookLogWarning, Logbook, Registry, Stage, guard

RULES = Registry.from_stages(
    {
        "train": Stage("epoch", ["before_batch", "batch"], "epoch_end"),
        "val": Stage("eval", "eval_batch", "eval_end"),
    },
    before="start",
    after="stop",
)
RULES.register("mine", "epoch-only")


@pytest.fixture
def book(records):
    return Logbook(RULES, sinks=[records.append])


def fire(book, *hooks, **values):
    """Fire each hook in turn, and log `values` in the last."""
    for hook in hooks[:-1]:
        with book.hook(hook):
            pass
    with book.hook(hooks[-1]):
        book.log_dict(values)


def rows(records):
    return [(r.level, r.stage, r.step, r.epoch, r.values) for r in records]


def test_one_with_is_the_whole_integration(book, records):
    fire(book, "start")
    for epoch in range(2):
        fire(book, "epoch", lr=epoch)
        fire(book, "before_batch", "batch", loss=1)
        fire(book, "eval", "eval_batch", error=1)
        fire(book, "eval_batch", error=2 + epoch)
        with book.hook("eval_end"):
            book.log("twice", 2 * book.read("error").value)
        fire(book, "mine", size=5)
        fire(book, "before_batch", "batch", loss=2)
        fire(book, "epoch_end")
    assert rows(records)[5:] == [
        ("step", "train", 2, 1, {"loss": 1}),
        ("epoch", "val", 2, 1, {"error": 2}),
        ("epoch", "val", 2, 1, {"twice": 4}),
        ("step", "train", 3, 1, {"loss": 2}),
        ("epoch", "train", 3, 1, {"lr": 1, "size": 5}),
    ]


def test_an_evaluation_inside_a_hook_does_not_take_that_hooks_values(book, records):
    fire(book, "epoch")
    with book.hook("batch"):
        fire(book, "eval", "eval_batch", error=1)  # its `end` hook never fires
        book.log("loss", 3)
    assert rows(records) == [
        ("epoch", "val", 0, 0, {"error": 1}),
        ("step", "train", 0, 0, {"loss": 3}),
    ]


def test_the_hook_after_the_loop_closes_what_is_open(book, records):
    fire(book, "epoch", lr=1)
    fire(book, "eval_batch", error=1)
    fire(book, "stop")
    assert [record.stage for record in records] == ["val", "train"]


def test_a_value_named_for_an_end_hook_lands_in_its_stage(book, records):
    for ppl in (10, 20):
        fire(book, "before_batch", "batch", "eval", "eval_end")
        book.log("ppl", ppl, hook="eval_end")
    assert rows(records) == [
        ("epoch", "val", 0, 0, {"ppl": 10}),
        ("epoch", "val", 1, 0, {"ppl": 20}),
    ]


def test_one_training_stage_follows_another(records):
    stages = {name: Stage(f"begin_{name}", name, training=True) for name in ("pretrain", "tune")}
    with Logbook(Registry.from_stages(stages), sinks=[records.append]) as book:
        for name in stages:
            fire(book, f"begin_{name}", lr=1)
            fire(book, name, name)
    assert rows(records) == [
        ("epoch", "pretrain", 1, 0, {"lr": 1}),
        ("epoch", "tune", 3, 1, {"lr": 1}),
    ]


def test_move_to_sets_the_step_under_way_and_the_epoch(book, records):
    book.move_to(epoch=4)
    fire(book, "epoch", "before_batch")
    with book.hook("batch"):
        book.move_to(step=100)
        fire(book, "eval_batch", error=1)
        book.log("loss", 1)
    book.move_to(epoch=7)
    fire(book, "epoch_end", "epoch", "batch", loss=2)
    assert [(r.stage, r.step, r.epoch) for r in records] == [
        ("val", 100, 4),
        ("train", 100, 4),
        ("train", 101, 8),
    ]


def test_end_step_inside_the_last_hook_stands_in_for_it_and_after_it_is_told(book, records):
    for tokens in (100, 200):
        with book.hook("batch"):
            book.log("loss", 1)
            book.end_step(tokens)
    assert [(r.step, r.stage_step) for r in records] == [(100, 0), (200, 1)]
    fire(book, "batch")
    with pytest.warns(HookLogWarning, match="ends_step=False"):
        book.end_step()


def test_a_guarded_trainer_drives_the_logbook_and_each_hook_counts_once(records):
    @guard(RULES)
    class Base:
        def __init__(self):
            self.book = Logbook(self.validator, sinks=[records.append])

        def log(self, name, value, on_step=None, on_epoch=None):
            self.book.log(name, value, on_step=on_step, on_epoch=on_epoch)

        def batch(self):
            for value in (1, 2):
                yield self.log("loss", value)

    class Child(Base):
        def batch(self):
            yield from super().batch()
            self.log("loss", 6)

    trainer = Child()
    for _ in range(2):
        list(trainer.batch())
    assert rows(records) == [("step", "train", step, 0, {"loss": 3}) for step in range(2)]


def test_a_rollback_inside_a_hook_goes_on_from_the_checkpoint(book, records):
    fire(book, "epoch")
    for loss in (1, 1000, 3):
        with book.hook("batch"):
            book.log("loss", loss, on_step=False, on_epoch=True)
            if loss == 1:
                good = book.state_dict()
            elif loss == 1000:
                book.load_state_dict(good, discard=True)
    fire(book, "epoch_end")
    assert rows(records) == [("epoch", "train", 1, 0, {"loss": 2})]


def test_a_trainer_that_resumes_at_the_next_epoch_ends_the_saved_one(book, records):
    first = Logbook(RULES)
    with first.hook("batch"):
        first.log("loss", 10, on_epoch=True)
        book.load_state_dict(json.loads(json.dumps(first.state_dict())))
    book.end_epoch()
    fire(book, "epoch", "batch", other=1)
    assert rows(records) == [
        ("step", "train", 0, 0, {"loss_step": 10}),
        ("epoch", "train", 0, 0, {"loss_epoch": 10}),
        ("step", "train", 1, 1, {"other": 1}),
    ]


def test_an_evaluation_on_a_background_thread_keeps_to_itself(book, records):
    fire(book, "epoch")
    with ThreadPoolExecutor(1) as pool:
        for error in (1, 3):
            pool.submit(fire, book, "eval_batch", error=error).result()
            fire(book, "batch", loss=0)
        pool.submit(fire, book, "eval_end").result()
    assert rows(records)[2:] == [("epoch", "val", 1, 0, {"error": 2})]


@pytest.mark.parametrize("hooks", ["start", "epoch", "before_batch batch", "batch epoch_end"])
def test_a_dispatcher_that_enters_a_hook_for_each_callback_is_told_once(book, hooks):
    with pytest.warns(HookLogWarning, match="once for each callback") as seen:
        for _ in range(3):
            fire(book, *hooks.split(), hooks.split()[-1])
    assert [warning.filename for warning in seen] == [__file__]


def test_values_that_pile_up_at_step_0_are_told_once():
    by_hand = Logbook(Registry.preset("lightning"))
    staged = Logbook(Registry.from_stages({"pretrain": Stage("begin", "batch", "end")}))
    with pytest.warns(HookLogWarning, match="`pretrain` all carry step 0") as seen:
        with by_hand.epoch("pretrain"):
            for _ in range(4):
                by_hand.log("loss", 1, hook="training_step")
                by_hand.end_step()
        for _ in range(3):
            fire(staged, "begin", "batch", "batch", loss=1)
            fire(staged, "end")
    assert len(seen) == 2


@pytest.mark.parametrize(
    ("stage", "training", "steps"),
    [("pretrain", True, [0, 1]), ("probe", False, [0, 0]), ("val", None, [0, 0])],
)
def test_a_stage_that_says_whether_it_trains_is_not_told(records, stage, training, steps):
    book = Logbook(sinks=[records.append])
    with book.epoch(stage, training=training):
        for _ in steps:
            book.log("loss", 1, on_step=True, on_epoch=False)
            book.end_step()
    assert [record.step for record in records] == steps


def test_an_epoch_inside_one_of_the_same_stage_is_told_once():
    book = Logbook()
    with pytest.warns(HookLogWarning, match=r"Call end_epoch\(\) first") as seen:
        book.begin_epoch()
        book.begin_epoch()
        book.begin_epoch()
    assert len(seen) == 1


@pytest.mark.parametrize(("failing", "then"), [("eval_batch", "stop"), ("eval", "eval_end")])
def test_an_evaluation_that_an_exception_breaks_off_does_not_count_for_a_monitor(
    book, failing, then
):
    monitor = book.monitor("error", stage="val")
    fire(book, "eval_batch", error=5)
    fire(book, "eval_end")
    with pytest.raises(InterruptedError), book.hook(failing):
        book.log_dict({"error": 0} if failing == "eval_batch" else {})
        raise InterruptedError
    fire(book, then)
    assert (monitor.best, monitor.improved) == (5, False)

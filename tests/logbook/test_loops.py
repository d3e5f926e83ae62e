"""Three kinds of training loop."""

import json

from hooklog import Logbook, Registry, Rule


def rows(records):
    return [(r.level, r.stage, r.step, r.epoch, r.values) for r in records]


def test_a_dispatcher_with_separate_begin_and_end_events(records):
    book = Logbook(Registry.preset("lightning"), sinks=[records.append])
    before = {"on_train_epoch_start": book.begin_epoch}
    after = {"on_train_batch_end": book.end_step, "on_train_epoch_end": book.end_epoch}

    def fire(event, **values):
        before.get(event, int)()
        book.log_dict(values, hook=event)
        after.get(event, int)()

    fire("on_train_start", size=9)
    for epoch in range(2):
        fire("on_train_epoch_start", lr=0.5**epoch)
        fire("on_train_batch_start", wait=epoch)
        fire("on_train_batch_end", loss=3 - epoch)
        fire("on_train_epoch_end")
    assert rows(records) == [
        ("step", "train", 0, 0, {"wait": 0, "loss": 3}),
        ("epoch", "train", 0, 0, {"size": 9, "lr": 1}),
        ("step", "train", 1, 1, {"wait": 1, "loss": 2}),
        ("epoch", "train", 1, 1, {"lr": 0.5}),
    ]


def test_reinforcement_learning_with_no_epochs_and_its_own_axis(records):
    rules = Registry({"on_episode_end": Rule.epoch_only(), "on_update": Rule.step_default()})
    with Logbook(rules, sinks=[records.append]) as book:
        for rollout, returns in enumerate([(1, 3), (), (8,)], 1):
            for total in returns:
                book.log("return", total, hook="on_episode_end")
            book.log("kl", rollout / 4, hook="on_update")
            book.end_step(2048 * rollout)
            book.flush()
    assert rows(records) == [
        ("step", "train", 2048, 0, {"kl": 0.25}),
        ("epoch", "train", 2048, 0, {"return": 2}),
        ("step", "train", 4096, 0, {"kl": 0.5}),
        ("step", "train", 6144, 0, {"kl": 0.75}),
        ("epoch", "train", 6144, 0, {"return": 8}),
    ]


def pretrain(book, micro_batches, checkpoints):
    book.begin_epoch()
    for micro in micro_batches:
        book.log("loss", micro, on_epoch=True, weight=1 + micro % 2, hook="training_step")
        if micro % 2:
            book.end_step(100 * (micro + 1))
        if micro % 4 == 3:
            book.flush()
            with book.epoch("val", sync=False):
                book.log("loss", -micro, hook="validation_step")
        checkpoints.append(json.dumps(book.state_dict(), allow_nan=False))


def test_pretraining_with_accumulation_validation_and_a_resume_at_any_point(records):
    rules, checkpoints = Registry.preset("lightning"), []
    pretrain(Logbook(rules, sinks=[records.append]), range(8), checkpoints)
    assert rows(records)[:4] == [
        ("step", "train", 200, 0, {"loss_step": 2 / 3}),
        ("step", "train", 400, 0, {"loss_step": 8 / 3}),
        ("epoch", "train", 400, 0, {"loss_epoch": 10 / 6}),
        ("epoch", "val", 400, 0, {"loss": -3}),
    ]
    for done, checkpoint in enumerate(checkpoints, 1):
        later = []
        book = Logbook(rules, sinks=[later.append])
        book.load_state_dict(json.loads(checkpoint))
        pretrain(book, range(done, 8), [])
        assert later == [record for record in records if record.step > 100 * done]
        assert book.read("loss", stage="val").value == -7

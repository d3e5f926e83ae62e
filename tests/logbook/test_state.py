import contextlib
import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hooklog import HookLogError, Logbook, LogbookStateError, Registry

RULES = Registry.preset("lightning")
STORED = Path(__file__).with_name("state-format-1.json").read_text()


def test_a_state_of_format_1_opens_whole(book, records):
    book.load_state_dict(json.loads(STORED))
    assert book.read("best") == (0.75, "summary", "train", 6, 1)
    with book.epoch("train"):
        with book.epoch("val"):
            book.log("error", 1.0, reduce="max", hook="validation_step")
        book.log("loss", 4.0, on_epoch=True)
        book.end_step()
    assert records == [
        ("epoch", "val", 6, 0, 1, {"error": 7.0}),
        ("step", "train", 7, 1, 1, {"loss_step": 3.0}),
        ("epoch", "train", 7, 1, 1, {"loss_epoch": 1.5}),
    ]


def test_an_epoch_mean_after_a_resume_is_over_all_batches(book):
    first = Logbook(RULES)
    first.begin_epoch()
    first.log("x", 1.0, hook="test_step")
    book.load_state_dict(first.state_dict())
    with book.epoch():
        book.log("x", 3.0, hook="test_step")
    assert book.read("x") == (2.0, "epoch", "train", 0, 0)


def test_a_resume_between_epochs_counts_on(book):
    first = Logbook(RULES)
    with first.epoch():
        first.end_step()
    book.load_state_dict(first.state_dict())
    with book.epoch():
        book.log("x", 3.0)
        book.end_step()
    assert book.read("x") == (3.0, "step", "train", 1, 1)


@pytest.mark.filterwarnings("ignore::hooklog.HookLogWarning")
def test_nan_survives_strict_json_and_close_delivers_a_restored_epoch(book):
    first = Logbook(RULES)
    first.summary("worst", -math.inf)
    first.begin_epoch("val")
    first.log("x", math.nan, hook="test_step")
    book.load_state_dict(json.loads(json.dumps(first.state_dict(), allow_nan=False)))
    book.close()
    assert math.isnan(book.read("x").value)
    assert book.read("worst").value == -math.inf


def test_loading_does_not_drop_undelivered_values(book):
    book.log("x", 1.0)
    with pytest.raises(LogbookStateError, match="would drop undelivered values of `x`"):
        book.load_state_dict(json.loads(STORED))
    book.end_step()
    assert book.read("x").value == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 4', "Upgrade"),
        ('"rank": [0, 1]', '"rank": [0, 0]', "At rank"),
        ('"stages"', '"other"', "At stages"),
        ('"mean"', '"mode"', "not a logbook's state"),
        ("0x1p1", "0x1p999999999", "not a logbook's state"),
        ("0x1p1", "0x1p-9999", "not a logbook's state"),
        ("true, true", "false, true", "damaged"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(book, old, new, message):
    before = book.state_dict()
    with pytest.raises(LogbookStateError, match=message):
        book.load_state_dict(json.loads(STORED.replace(old, new)))
    assert book.state_dict() == before


@pytest.mark.filterwarnings("ignore::hooklog.HookLogWarning")
@given(st.data())
def test_any_change_to_a_state_loads_or_gives_a_typed_error(data):
    with Logbook(RULES) as source:
        source.load_state_dict(json.loads(STORED))
        source.monitor("error", stage="val")
        packed = source.state_dict()
    is_new = data.draw(st.booleans())
    node = saved = json.loads(packed["readings"] if is_new else STORED)
    while True:
        key = data.draw(st.sampled_from(list(node if isinstance(node, dict) else range(len(node)))))
        if (
            not isinstance(node[key], list | dict)
            or not node[key]
            or not data.draw(st.integers(0, 5))
        ):
            break
        node = node[key]
    node[key] = data.draw(st.sampled_from([None, -1, 3, 1.5, "x", "nan", True, [], {}, "-0x1p9"]))
    with contextlib.suppress(HookLogError), Logbook(RULES) as book:
        book.load_state_dict({**packed, "readings": json.dumps(saved)} if is_new else saved)
        assert book.state_dict()["format"] == 3


def test_a_steps_only_value_of_weight_0_survives_a_resume(book):
    first = Logbook()
    first.log("x", 0.7, weight=0)
    book.load_state_dict(json.loads(json.dumps(first.state_dict())))
    book.end_step()
    assert book.read("x").value == 0.7


def test_a_rollback_drops_what_is_undelivered_and_restores_the_monitors(records):
    book = Logbook(sinks=[records.append], window=2)
    best = book.monitor("error", stage="val")
    with book.epoch():
        book.log("loss", 1.0)
        book.end_step()
        good = book.state_dict()
        book.log("loss", math.nan)
        with book.epoch("val"):
            book.log("error", 0.5)
        book.load_state_dict(good, discard=True)
        assert best.best is None
        book.log("loss", 3.0)
        book.end_step()
    assert records[1:] == [("step", "train", 1, 1, 0, {"loss": 2.0})]


def test_a_state_of_format_2_opens_whole(records):
    rules = Registry.load(Path(__file__).with_name("rules-format-2.toml"))
    book = Logbook(rules, sinks=[records.append], window=2)
    book.load_state_dict(json.loads(Path(__file__).with_name("state-format-2.json").read_text()))
    best = book.monitor("error", stage="val", patience=1)
    with book.hook("batch"):
        book.log("loss", 4.0, on_epoch=True)
    with book.hook("epoch_end"):
        pass
    assert records == [
        ("epoch", "val", 0, 1, 0, {"error": 7.0}),
        ("step", "train", 1, 1, 0, {"loss_step": 3.0}),
        ("epoch", "train", 1, 1, 0, {"loss_epoch": 3.0}),
    ]
    assert (best.best, best.should_stop) == (5.0, True)


def test_a_state_of_format_3_opens_whole(records):
    with Logbook(sinks=[records.append]) as book:
        best = book.monitor("error", stage="val", min_delta=0.5)
        book.load_state_dict(
            json.loads(Path(__file__).with_name("state-format-3.json").read_text())
        )
        assert (best.best, best.best_step, book.results("val")) == (3, 0, {"error": 3})
        for loss in book.steps([5.0, 9.0], accumulate=2, timing=False):  # 1.0 began the step
            book.log("loss", loss, on_epoch=True)
    assert records == [
        ("step", "train", 1, 1, 1, {"loss_step": 3}),
        ("step", "train", 2, 2, 1, {"loss_step": 9}),
        ("epoch", "train", 2, 2, 1, {"loss_epoch": 5}),
    ]

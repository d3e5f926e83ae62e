import dataclasses
import enum
import functools
import math
import pickle
import random
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

import attrs
import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hooklog import Logbook, Registry
from hooklog.runs import RunError, RunRecorder, _reader, compare_runs
from tests.runs.helpers import diff, diff_values, keys, snap, step, write

NAN, INF = math.nan, math.inf
LOSSES = [step(i, loss=1 / (i + 1)) for i in range(6)]


def test_equal_runs_match(tmp_path):
    result = diff(tmp_path, LOSSES, LOSSES)
    assert result.ok and result
    assert (result.matched, result.compared, result.first_divergence) == (["loss"], 6, None)
    assert result.mismatched == result.only_in_a == result.only_in_b == []
    assert str(result).startswith("The runs match.")


def test_the_first_divergence_is_the_earliest_step_of_any_key(tmp_path):
    a = [step(i, loss=1.0, norm=1.0) for i in range(6)]
    b = [step(i, loss=1.0 + (i > 3), norm=1.0 + i * (i > 1)) for i in range(6)]
    result = diff(tmp_path, a, b)
    first = result.first_divergence
    assert not result.ok and not result
    assert (first.step, first.key, first.count, first.size) == (2, "norm", 4, 5.0)
    assert keys(result.mismatched) == ["norm", "loss"]
    assert str(result).splitlines()[0] == (
        "First divergence at step 2: `norm`: A 1.0, B 3.0, off by 2; "
        "4 of 6 values differ, by up to 5"
    )
    assert pickle.loads(pickle.dumps(result)) == result


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        (1.0, 1.0 + 5e-6, True),
        (1.0, 1.0 + 2e-5, False),
        (0.0, 5e-7, True),
        (0.0, -0.0, True),
        (NAN, NAN, True),
        (NAN, 0.0, False),
        (NAN, INF, False),
        (INF, INF, True),
        (INF, -INF, False),
        (INF, 1e308, False),
        (1.7e308, -1.7e308, False),
    ],
)
def test_floats_are_close_in_the_same_way_in_records_dumps_and_arrays(tmp_path, a, b, same):
    for x, y in ((a, b), (b, a)):
        assert diff(tmp_path, [step(0, x=x)], [step(0, x=y)]).ok == same
        assert diff_values(tmp_path, x, y).ok == same
        assert diff_values(tmp_path, np.array([1.0, x]), np.array([1.0, y])).ok == same


def test_no_tolerance_makes_nan_equal_to_a_number(tmp_path):
    assert not diff_values(tmp_path, NAN, 1.0, atol=INF, rtol=INF).ok


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (10**9, 10**9 + 1),
        (2**80, 2**80 + 1),
        (10**400, NAN),
        (np.int64(2**53), np.int64(2**53 + 1)),
        (np.array([2**53]), np.array([2**53 + 1])),
        (np.array([2**63 - 1]), np.array([2**63], np.uint64)),
        (np.array([True, False]), np.array([True, True])),
        ("cosine", "Cosine"),
        ("1", 1),
        ("NaN", NAN),
        (None, NAN),
        (True, 1),
        ([], {}),
        (np.zeros((2, 3)), np.zeros((3, 2))),
        (np.zeros(3), np.zeros((1, 3))),
        (np.zeros(1), 0.0),
        (np.zeros((0, 2)), np.zeros((0, 3))),
        (np.array(["a", "b"]), np.array(["a", "c"])),
        ({"a.b": 1}, {"a": {"b": 1}}),
        ([1, 2], [1, 2, 3]),
    ],
)
def test_all_else_is_exact_whatever_the_tolerance(tmp_path, a, b):
    assert not diff_values(tmp_path, a, b, atol=1e30).ok
    assert not diff_values(tmp_path, b, a, atol=1e30).ok
    assert diff_values(tmp_path, a, a).ok


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (1, 1.0),
        (np.float32(0.1), 0.1),
        (np.float32([0.1]), np.float64([0.1])),
        (np.int8([3]), np.uint64([3])),
        ((1, 2), [1, 2]),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (1 + 2j, np.complex64(1 + 2j)),
    ],
)
def test_the_width_or_the_container_of_a_value_is_no_difference(tmp_path, a, b):
    assert diff_values(tmp_path, a, b).ok


def test_one_element_of_a_large_array_is_found_and_placed(tmp_path):
    a = np.zeros((600, 600), np.float32)
    b = a.copy()
    b[599, 7], b[0, 0] = 0.5, 0.25
    [found] = diff_values(tmp_path, a, b).mismatched
    assert found.size == 0.5
    assert found.detail == "2 of 360000 elements, most by 0.5 at [599, 7]: A 0.0, B 0.5"


def test_the_distance_of_large_integers_is_exact(tmp_path):
    assert diff_values(tmp_path, np.array([2**62]), np.array([2**62 + 3])).mismatched[0].size == 3


def test_nested_values_are_named_by_path(tmp_path):
    a, b = ({"layers": [{"w": 1.0}, {"w": w}]} for w in (1.0, 2.0))
    result = diff_values(tmp_path, a, b)
    assert (result.matched, keys(result.mismatched)) == (["x.layers[0].w"], ["x.layers[1].w"])


def test_tolerances_go_by_the_first_pattern_that_matches(tmp_path):
    a, b = ([step(0, **{"time": x, "grad/a": x, "grad[0]": x, "loss": x})] for x in (1.0, 1.1))
    atol = {"grad/a": 0, "grad*": 1, "step:time": INF}
    assert keys(diff(tmp_path, a, b, atol=atol).mismatched) == ["grad/a", "loss"]
    assert keys(diff(tmp_path, a, b, rtol={"grad[0]": 0.1}).mismatched) == [
        "time",
        "grad/a",
        "loss",
    ]
    assert diff(tmp_path, a, b, rtol=0.1).ok


def test_an_atol_for_all_keys_does_not_hide_a_small_setting(tmp_path):
    a, b = ([snap(config={"eps": eps})] for eps in (1e-8, 1e-7))
    assert keys(diff(tmp_path, a, b).mismatched) == ["eps"]
    assert not diff(tmp_path, a, b, atol=1e-3).ok
    assert not diff(tmp_path, a, b, atol={"loss": 1, "*": 1e-3}).ok
    assert diff(tmp_path, a, b, atol={"config:*": 1e-3, "*": 0}).ok


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: np.array([x])])
def test_an_integer_is_exact_beside_a_float(tmp_path, wrap):
    assert not diff_values(tmp_path, wrap(10**6), wrap(10**6 + 1.0)).ok
    assert not diff_values(tmp_path, wrap(10**6 + 1.0), wrap(10**6)).ok
    assert diff_values(tmp_path, wrap(10**6), wrap(1e6)).ok


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_random_generator_is_compared_by_its_state(tmp_path, make):
    for event in (lambda value: snap(config={"x": value}), lambda value: (0, {"x": value})):
        assert diff(tmp_path, [event(make(0))], [event(make(0))]).ok
        assert keys(diff(tmp_path, [event(make(0))], [event(make(1))]).mismatched) == ["x"]


def test_slots_and_bytes_are_stored_whole(tmp_path):
    class Crop:
        __slots__ = ("size", "unset")

        def __init__(self, size):
            self.size = size

    a, b = ([snap(config={"crop": Crop(n), "raw": b"x at 0x%d" % n})] for n in (1, 2))
    assert keys(diff(tmp_path, a, b).mismatched) == ["crop.size", "raw"]


def test_since_takes_in_the_snapshot_from_which_both_runs_set_out(tmp_path):
    def setting_out(seed):
        return [lambda _: np.random.seed(seed), snap("epoch 1"), *LOSSES[3:]]

    state = np.random.get_state()
    straight = [snap("epoch 0"), *LOSSES[:3], snap("saved"), *setting_out(0)]
    assert diff(tmp_path, straight, setting_out(0), since=3).ok
    assert keys(diff(tmp_path, straight, setting_out(1), since=3).mismatched) == ["numpy"]
    assert diff(tmp_path, straight, setting_out(1), since=4).ok
    np.random.set_state(state)


@pytest.mark.parametrize(
    "options",
    [
        {"atol": -1},
        {"rtol": NAN},
        {"atol": "1e-3"},
        {"atol": {"x": None}},
        {"step": "3"},
        {"step": 1, "since": 1},
        {"compare": lambda *_: "yes"},
    ],
)
def test_bad_options_are_refused(tmp_path, options):
    with pytest.raises(RunError, match=r"must be|Pass one|Return"):
        diff(tmp_path, LOSSES, LOSSES, **options)


def test_a_key_or_a_step_on_one_side_differs_in_either_direction(tmp_path):
    longer = [*LOSSES, step(6, loss=0.1), step(7, loss=0.1), step(2, extra=1.0)]
    there, back = diff(tmp_path, longer, LOSSES), diff(tmp_path, LOSSES, longer)
    for result, found in ((there, there.only_in_a), (back, back.only_in_b)):
        assert not result.ok and not result.mismatched
        assert [(d.key, d.step, d.count) for d in found] == [("extra", 2, 1), ("loss", 6, 2)]
        assert result.first_divergence == found[0]
    assert there.only_in_b == back.only_in_a == []


def test_levels_and_stages_are_kept_apart(tmp_path):
    a = [step(0, loss=1.0), step(0, stage="val", loss=2.0), step(0, level="epoch", loss=3.0)]
    b = [step(0, loss=1.0), step(0, stage="val", loss=3.0), step(0, level="epoch", loss=2.0)]
    found = diff(tmp_path, a, b).mismatched
    assert [(d.section, d.key) for d in found] == [("step", "val/loss"), ("epoch", "loss")]


def test_each_value_of_a_repeated_step_counts(tmp_path):
    a, b = (
        [step(5, stage="val", stage_step=i, x=x) for i, x in enumerate(xs)]
        for xs in ([1, 2, 3], [1, 9, 3])
    )
    [found] = diff(tmp_path, a, b).mismatched
    assert found.detail.startswith("value 2 of that step: A 2.0, B 9.0")
    assert diff(tmp_path, a, a[::-1]).ok
    assert diff(tmp_path, a, a[:2]).only_in_a[0].count == 1


def test_steps_that_a_resume_repeats_are_extra_values(tmp_path):
    result = diff(tmp_path, LOSSES, LOSSES[:5] + LOSSES[3:])
    assert not result.mismatched
    assert [(d.step, d.count) for d in result.only_in_b] == [(3, 2)]


def test_the_last_summary_stands_whenever_it_was_written(tmp_path):
    a = [step(1, level="summary", best=0.5), step(2, level="summary", best=0.9)]
    assert diff(tmp_path, a, [step(7, level="summary", stage="val", best=0.9)]).ok
    assert keys(diff(tmp_path, a, a[:1]).mismatched) == ["best"]


@settings(max_examples=25)
@given(
    st.dictionaries(st.tuples(st.integers(-3, 3), st.sampled_from("xyz")), st.floats(), min_size=1),
    st.randoms(use_true_random=False),
)
def test_the_order_and_the_splitting_of_records_make_no_difference(tmp_path_factory, table, rng):
    apart = [step(at, **{key: value}) for (at, key), value in table.items()]
    rng.shuffle(apart)
    together = [step(at, **{k: v for (s, k), v in table.items() if s == at}) for at in range(-3, 4)]
    result = diff(tmp_path_factory.mktemp("runs"), apart, together)
    assert result.ok and result.compared == len(table)


def test_values_that_were_moved_to_disk_compare_the_same(tmp_path, monkeypatch):
    a, b = (
        [(i, {"f": i + (i > at) / 2, "s": str(i + (i > at))}) for i in range(40)] for at in (99, 30)
    )
    in_memory = diff(tmp_path, a, b)
    monkeypatch.setattr(_reader, "_BUFFER", 200)
    assert diff(tmp_path, a, b) == in_memory
    assert [(d.step, d.count) for d in in_memory.mismatched] == [(31, 9), (31, 9)]


def test_one_step_or_the_steps_since_one_can_be_compared(tmp_path):
    a = [*LOSSES[:3], snap(config={"lr": 1}), *LOSSES[3:]]
    b = [LOSSES[2], snap(config={"lr": 2}), step(3, loss=9.0), *LOSSES[4:]]
    assert keys(diff(tmp_path, a, b, step=2).mismatched) == ["lr"]
    assert keys(diff(tmp_path, a, b, step=3).mismatched) == ["loss"]
    assert keys(diff(tmp_path, a, b, step=0).only_in_a) == ["loss"]
    assert diff(tmp_path, a, b, step=4).compared == 1
    assert diff(tmp_path, a, b, since=4).ok
    assert "First unequal value at step 3: `loss`" in str(diff(tmp_path, a, b))


def test_a_late_record_does_not_date_a_snapshot_back(tmp_path):
    a, b = ([lambda it: it._note_ended_step(5), *LOSSES[:2], snap(config=[x])] for x in (1, 2))
    assert diff(tmp_path, a, b, since=4).first_divergence.step == 5


def test_a_comparison_of_nothing_never_passes(tmp_path):
    for result, words in (
        (diff(tmp_path, [], []), "A is empty"),
        (diff(tmp_path, [step(0)], [(0, {})]), "B is empty"),
        (diff(tmp_path, LOSSES, [], compare=lambda *_: True), "B is empty"),
        (diff(tmp_path, LOSSES, LOSSES, step=99), "no value to compare at step 99"),
        (diff(tmp_path, LOSSES, LOSSES, ignore="*"), "Nothing was compared"),
    ):
        assert not result.ok and words in str(result)


def test_compare_overrides_every_kind_of_difference(tmp_path):
    a = [step(0, x=1.0, y=1.0), (0, {"w": np.zeros(2)}), snap(config={"name": "a"})]
    b = [step(0, x=2.0), (0, {"w": np.zeros(3)}), snap(config={"name": "b"}), snap("more")]
    calls = {}

    def accept(section, key, a, b):
        calls[section, key] = a, b
        return np.True_

    assert diff(tmp_path, a, b, compare=accept).ok
    assert calls["step", "x"] == (1.0, 2.0) and calls["step", "y"] == (1.0, None)
    assert calls["config", "name"] == ("a", "b") and calls["snapshot", "more"] == (None, "more")
    assert [side.shape for side in calls["dump", "w"]] == [(2,), (3,)]
    assert diff(tmp_path, a, b, compare=lambda *_: None) == diff(tmp_path, a, b)
    refused = diff(tmp_path, a, a, compare=lambda section, key, a, b: key != "x").mismatched
    assert [(d.key, d.detail) for d in refused] == [("x", "refused by `compare`")]


def test_an_error_in_compare_is_the_users_own(tmp_path):
    with pytest.raises(KeyError):
        diff(tmp_path, LOSSES, LOSSES, compare=lambda *_: {}["oops"])


@pytest.mark.parametrize(("key", "module"), [("python", random), ("numpy", np.random)])
def test_another_random_state_differs_and_a_snapshot_draws_nothing(tmp_path, key, module):
    assert diff(tmp_path, [snap()], [snap()]).ok
    b = [lambda _: module.random(), snap()]
    result = diff(tmp_path, [snap()], b, atol=INF)
    assert [(d.section, d.key, d.label) for d in result.mismatched] == [("random", key, "s")]
    assert diff(tmp_path, [snap()], b, ignore=["random:*"]).ok


def test_snapshots_pair_by_label_and_a_missing_one_is_one_difference(tmp_path):
    one, two = snap("one", config={"x": 1}), snap("two", config={"x": 2})
    assert diff(tmp_path, [one, two], [two, one]).ok
    assert keys(diff(tmp_path, [one, two], [two]).only_in_a) == ["one"]
    [found] = diff(tmp_path, [one, one], [one, snap("one", config={"x": 3})]).mismatched
    assert found.label == "one #2"


def test_a_configuration_of_objects_is_stored_as_fields_and_text(tmp_path):
    class Mode(enum.Enum):
        FAST, SLOW = 1, 2

    @dataclasses.dataclass
    class Data:
        root: Path

    class Augment:
        def __init__(self, flip):
            self.flip, self.me = flip, self

    def config(n):
        return Namespace(
            mode=Mode(n), data=Data(Path(f"d{n}")), augment=Augment(n), tags={"a", f"t{n}"},
            make=functools.partial(round, ndigits=n), act=lambda: 0, lock=object(), raw=b"\xff",
        )  # fmt: skip

    assert diff(tmp_path, [snap(config=config(1))], [snap(config=config(1))]).ok
    found = diff(tmp_path, [snap(config=config(1))], [snap(config=config(2))]).mismatched
    assert keys(found) == ["mode", "data.root", "augment.flip", "tags[1]", "make.keywords.ndigits"]


@dataclasses.dataclass
class Fields:
    width: int = 1


class Model(pydantic.BaseModel):
    width: int = 1


class Row(NamedTuple):
    width: int = 1


class Printed:
    def __repr__(self):
        return "Printed()"


class Exported:
    def to_dict(self):
        return {"width": 1}


@attrs.define
class Slotted:
    width: int = 1


class Descriptor:
    def __init__(self, get):
        self.get = get

    def __get__(self, instance, owner):
        return self.get(instance)


@pytest.mark.parametrize(
    ("base", "kind"),
    [
        *((base, property) for base in (object, Fields, Printed, Exported, Namespace, dict)),
        *((base, functools.cached_property) for base in (Model, Row, Slotted)),
        *((base, Descriptor) for base in (object, Model)),
    ],
)
def test_configurations_that_differ_in_an_inherited_property_differ(tmp_path, base, kind):
    def config(rate):
        class Mixin:
            lr = kind(lambda self: rate)

        class Config(Mixin, base):
            pass

        return [snap(config={"train": Config()})]

    assert diff(tmp_path, config(0.1), config(0.1)).ok
    assert keys(diff(tmp_path, config(0.1), config(0.2)).mismatched) == ["train.lr"]


@pytest.mark.parametrize("make", [lambda cls: cls, lambda cls: cls()], ids=["class", "instance"])
def test_configurations_that_differ_in_a_class_attribute_differ(tmp_path, make):
    def config(rate):
        class Config:
            class optimizer:
                lr = rate

        return [snap(config=make(Config))]

    assert keys(diff(tmp_path, config(0.1), config(0.2)).mismatched) == ["optimizer.lr"]


@attrs.define
class Hidden:
    lr: float = attrs.field(repr=False)
    inner: object = attrs.field(default=None, repr=False)


@dataclasses.dataclass
class Derived:
    rate: dataclasses.InitVar[float]

    def __post_init__(self, rate):
        self.lr = rate


class Computed(pydantic.BaseModel):
    _lr: float

    @pydantic.computed_field
    def lr(self) -> float:
        return self._lr


def having(config, **attributes):
    for name, value in attributes.items():
        setattr(config, name, value)
    return config


@pytest.mark.parametrize(
    ("make", "key"),
    [
        (Hidden, "lr"),
        (lambda lr: Hidden(0, Hidden(0, Hidden(lr))), "inner.inner.lr"),
        (Derived, "lr"),
        (lambda lr: having(Computed(), _lr=lr), "lr"),
        (lambda lr: having(Printed(), lr=lr), "lr"),
        (lambda lr: having(Exported(), lr=lr), "lr"),
        (lambda lr: type("Config", (), {"loss": math.sin if lr > 0.1 else math.cos}), "loss"),
        (lambda lr: type("Config", (), {"loss": snap if lr > 0.1 else step})(), "loss"),
        (Row, "[0]"),
    ],
)
def test_a_setting_that_the_fields_or_the_repr_leave_out_differs_once(tmp_path, make, key):
    assert diff(tmp_path, [snap(config=make(0.1))], [snap(config=make(0.1))]).ok
    result = diff(tmp_path, [snap(config=make(0.1))], [snap(config=make(0.2))])
    assert keys(result.mismatched) == [key]


@pytest.mark.parametrize("kind", [Printed, Exported])
def test_text_that_an_object_does_not_show_is_compared_but_not_stored(tmp_path, kind):
    def run(key):
        return [snap(config=having(kind(), api_key=key))]

    assert diff(tmp_path, run("secret-one"), run("secret-one")).ok
    assert keys(diff(tmp_path, run("secret-one"), run("secret-two")).mismatched) == ["api_key"]
    logs = [log.read_text() for log in tmp_path.rglob("*.jsonl")]
    assert logs and not any("secret" in log for log in logs)


def test_awkward_properties_are_stored_and_leave_the_object_as_it_was(tmp_path):
    class Config(Model):
        not_yet = property(lambda self: self.missing)
        parent = property(lambda self: Config())
        cached = functools.cached_property(lambda self: 3)

    seen, config = {}, Config()
    events = [snap(config=config)]
    diff(
        tmp_path, events, events, ignore=["random:*", "s"], compare=lambda *a: seen.update([a[1:3]])
    )
    assert seen == {
        "width": 1,
        "not_yet": "<raises AttributeError>",
        "parent.width": 1,
        "cached": 3,
    }
    assert vars(config) == {"width": 1}


def test_users_text_cannot_drive_the_terminal(tmp_path):
    evil = "\x1b[2J\n\u202e\ud800"
    a, b = ([step(0, stage=evil, **{evil: x}), snap(evil, config={evil: evil * x})] for x in (1, 2))
    result = diff(tmp_path / "\x1b", a, b)
    assert len(result.mismatched) == 2
    assert all(line.isprintable() for line in str(result).split("\n"))
    assert str(result.first_divergence).isprintable()


def test_each_rank_is_compared_with_the_same_rank(tmp_path):
    for name, values in (("a", (1, 2)), ("b", (1, 3))):
        for rank, value in enumerate(values):
            with RunRecorder(tmp_path / name, rank=rank, ranks=2) as recorder:
                recorder.dump(0, {"x": np.array([value])})
    [found] = compare_runs(tmp_path / "a", tmp_path / "b").mismatched
    assert found.rank == 1 and "rank 1" in str(found)
    alone = write(tmp_path / "c", (0, {"x": np.array([1])}))
    assert [d.rank for d in compare_runs(tmp_path / "a", alone).only_in_a] == [1]
    (tmp_path / "a" / "rank-1.jsonl").unlink()
    assert "only 1 of its 2 ranks" in compare_runs(tmp_path / "a", tmp_path / "a").problems[0]


def test_a_logbook_records_steps_epochs_validations_and_summaries(tmp_path):
    def train(name, slip):
        with (
            RunRecorder(tmp_path / name) as recorder,
            Logbook(Registry.preset("lightning"), sinks=[recorder]) as book,
        ):
            with book.epoch("train"):
                for i in range(4):
                    book.log("loss", i + slip * (i == 2), on_epoch=True, hook="training_step")
                    book.end_step()
                with book.epoch("val"):
                    for i in range(2):
                        book.log("acc", i, on_step=True, hook="validation_step")
                        book.end_step()
            book.summary("best", 1)
        return tmp_path / name

    assert compare_runs(train("a", 0), train("same", 0)).compared == 4 + 1 + 2 + 1 + 1
    result = compare_runs(tmp_path / "a", train("b", 1))
    assert (result.first_divergence.step, keys(result.mismatched)) == (
        2,
        ["loss_step", "loss_epoch"],
    )

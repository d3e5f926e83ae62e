import json
from pathlib import Path

import pytest

from hooklog import RuleError
from hooklog.runs import OptimizerError, OptimizerTable, state_shape

# The state that torch 2.13 and Keras 3.16 were seen to keep.
MEASURED = json.loads(Path(__file__).with_name("optimizer-slots.json").read_text())
SHAPES = {"rank 1": (5,), "rank 2": (5, 7), "rank 3": (3, 5, 7)}


@pytest.mark.parametrize("name", MEASURED)
def test_the_table_has_each_measured_slot_with_its_kind_and_its_option(name):
    slots = OptimizerTable()[name]
    variants = [{"set": {}, "adds": MEASURED[name]["slots"]}, *MEASURED[name].get("options", [])]
    for variant in variants:
        for slot, kinds in variant["adds"].items():
            assert slots[slot].when in (variant["set"] or [None])
            by_rank = kinds if isinstance(kinds, dict) else dict.fromkeys(SHAPES, kinds)
            for rank, kind in by_rank.items():
                *lead, rows, columns = (None, *SHAPES[rank])
                one = [1] if name.startswith("torch") else []
                wanted = {
                    "parameter": [SHAPES[rank]],
                    "scalar": [()],
                    "global": [(), None],
                    "row": [(*lead[1:], rows, *one)],
                    "column": [(*lead[1:], *one, columns)],
                }
                assert state_shape(name, slot, SHAPES[rank]) in wanted[kind]


def test_a_shard_has_the_shape_of_a_parameter_of_its_size():
    assert state_shape("keras.Ftrl", "linear", [250, 16]) == (250, 16)
    assert state_shape("torch.Adafactor", "row_var", (0, 16)) == (0, 1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("torch.adam", "step", ()), "Did you mean `torch.Adam`"),
        (("torch.Adam", "momentum", (2,)), "for that shape: step, exp_avg"),
        (("torch.Adafactor", "row_var", (2,)), "for that shape: step, variance"),
        (("torch.Adam", "exp_avg", (2, -1)), "must be sizes"),
        (("torch.Adam", "exp_avg", 3), "must be sizes"),
    ],
)
def test_an_unknown_name_slot_or_shape_is_a_value_error(arguments, words):
    with pytest.raises(OptimizerError, match=words) as caught:
        state_shape(*arguments)
    assert isinstance(caught.value, ValueError)


def test_a_registered_optimizer_is_in_that_table_alone():
    table = OptimizerTable()
    table.register("Mine", {"m": "parameter", "r": {"shape": "row", "when": "factored"}})
    assert state_shape("Mine", "r", (4, 2), table=table) == (4,)
    assert "Mine" not in OptimizerTable()
    with pytest.raises(RuleError, match="replace=True"):
        table.register("Mine", {})
    table.register("Mine", table["torch.Adam"], replace=True)
    assert table["Mine"] == table["torch.Adam"]


@pytest.mark.parametrize(
    ("name", "slots", "words"),
    [
        ("Mine", {"m": "matrix"}, "Mine.m.shape: it should be 'parameter'"),
        ("Mine", {"m": {"shape": "row", "keepdims": True}}, "Did you mean `keepdim`"),
        ("Mine", ["m"], "as a dict"),
        (None, {}, "must be a class"),
    ],
)
def test_a_bad_registration_is_refused(name, slots, words):
    with pytest.raises(RuleError, match=words):
        OptimizerTable().register(name, slots)


def test_a_file_is_laid_over_the_built_in_table(tmp_path):
    path = tmp_path / "optimizers.toml"
    path.write_text('[optimizers.Mine]\nm = "parameter"')
    assert set(OptimizerTable.load(path)) == {*MEASURED, "Mine"}
    path.write_text("format = 2")
    with pytest.raises(RuleError, match="reads format 1, not 2"):
        OptimizerTable.load(path)
    path.write_text('format = "1"')
    with pytest.raises(RuleError, match="format: it should be a valid integer"):
        OptimizerTable.load(path)

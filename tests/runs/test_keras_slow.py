import contextlib
import importlib
import inspect

import keras
import ml_dtypes
import numpy as np
import pytest
from keras import layers, ops, optimizers

from hooklog.runs import OptimizerTable, audit_optimizers, describe_optimizers, state_shape
from tests.runs.helpers import diff, keys, snap, stored

X = np.arange(16, dtype="float32").reshape(4, 4)

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # inside Keras


def network(optimizer, fit=True):
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(3), layers.BatchNormalization(name="norm"), layers.Dropout(0.5)]
    model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1, name="head")])
    model.compile(optimizer, "mse")
    if fit:
        model.fit(X, X[:, :1], batch_size=2, verbose=0)
    return model


def found(model, **options):
    findings = audit_optimizers(model, model.optimizer, **options)
    return [(each.kind, each.parameter and each.parameter.split("/", 1)[1]) for each in findings]


def snapshot(optimizer):
    def take(recorder):
        model = network(optimizer)
        recorder.snapshot("s", model=model, optimizers=model.optimizer)

    return [take]


MULTI = getattr(optimizers, "MultiOptimizer", None)  # the lowest Keras has none


def make(cls, **options):
    if cls is optimizers.LossScaleOptimizer:
        return cls(optimizers.SGD(momentum=0.9))
    if cls is MULTI:
        return cls(optimizers.OptimizerMap(optimizers.SGD(), {".*p2": optimizers.Adam()}))
    return cls(**options)


CLASSES = [
    cls
    for cls in vars(optimizers).values()
    if isinstance(cls, type)
    and issubclass(cls, optimizers.Optimizer)
    and cls is not optimizers.Optimizer
]


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_the_table_agrees_with_the_real_optimizer(tmp_path, cls):
    name = f"keras.{cls.__name__}"
    slots, seen = OptimizerTable()[name], set()
    switches = {"amsgrad": True, "momentum": 0.9, "centered": True, "use_ema": True}
    switches["gradient_accumulation_steps"] = 2
    accepted = inspect.signature(cls.__init__).parameters
    wraps = cls in (optimizers.LossScaleOptimizer, MULTI)
    for options in [{}, *({key: value} for key, value in switches.items() if key in accepted)]:
        shapes = [(5,), (5, 7), (3, 5, 7)]
        model = {f"p{len(s)}": keras.Variable(np.ones(s, "f4"), name=f"p{len(s)}") for s in shapes}
        optimizer = make(cls, **options)
        optimizer.build(list(model.values()))
        if cls is not optimizers.Muon:  # in Keras 3.11, its step fails on TensorFlow
            optimizer.apply([ops.ones(shape) for shape in shapes], list(model.values()))
        assert audit_optimizers(model, optimizer, ignore="weight_decay") == []

        state = {}

        def note(section, key, a, b, state=state):
            if section == "state":
                state[key] = np.shape(a)

        assert diff(tmp_path, *[[snap(model=model, optimizers=optimizer)]] * 2, compare=note).ok
        assert len(state) == len(optimizer.variables)
        for key, shape in () if wraps else state.items():
            owner, slot = key.split(".")
            seen.add(slot)
            assert slots[slot].when is None or getattr(optimizer, slots[slot].when)
            assert shape == state_shape(name, slot, model[owner].shape if owner in model else ())
    assert wraps or seen == set(slots)


def test_two_models_of_one_process_match_although_keras_numbers_their_layers_on(tmp_path):
    result = diff(tmp_path, snapshot(optimizers.Nadam()), snapshot(optimizers.Nadam()))
    assert result.ok, result
    assert {"sequential/dense/kernel.velocity", "sequential/norm/moving_mean"} <= {*result.matched}
    assert any("seed_generator_state" in key for key in result.matched)


def test_the_layers_inside_a_bidirectional_one_are_counted_anew_too(tmp_path):
    def model():
        keras.utils.set_random_seed(0)
        layer = keras.layers.Bidirectional(keras.layers.GRU(2))
        return keras.Sequential([keras.Input((3, 2)), layer])

    assert diff(tmp_path, [snap(model=model())], [snap(model=model())]).ok


def test_another_class_or_schedule_differs(tmp_path):
    result = diff(tmp_path, snapshot(optimizers.Adam()), snapshot(optimizers.Lamb()))
    assert "[0].class" in keys(result.mismatched)
    a, b = (optimizers.schedules.CosineDecay(0.1, steps) for steps in (10, 20))
    result = diff(tmp_path, snapshot(optimizers.SGD(a)), snapshot(optimizers.SGD(b)))
    assert "[0].defaults.learning_rate.config.decay_steps" in keys(result.mismatched)
    result = diff(tmp_path, [snap(schedulers=a)], [snap(schedulers=b)])
    assert keys(result.mismatched) == ["[0].decay_steps"]


@pytest.mark.parametrize("fit", [False, True])
def test_decay_follows_the_exclusions_before_and_after_the_build(fit):
    optimizer = optimizers.AdamW()
    model = network(optimizer, fit=False)
    optimizer.exclude_from_weight_decay([model.get_layer("norm").beta], var_names=["bias"])
    if fit:
        model.fit(X, X[:, :1], batch_size=2, verbose=0)
    assert found(model, steps=2 * fit, decay=True, lr=1e-3) == [("weight_decay", "norm/gamma")]
    assert "  group 1: lr 0.001, decay 0, 7 elements" in describe_optimizers(model, optimizer)


def test_a_layer_that_was_unfrozen_late_and_bad_slots_are_named():
    model = network(optimizers.Adam(), fit=False)
    model.get_layer("head").trainable = False
    model.optimizer.build(model.trainable_variables)
    model.get_layer("head").trainable = True
    model.optimizer._momentums[2] = None
    model.optimizer._velocities[3] = keras.Variable(
        np.zeros(9), name=model.optimizer._velocities[3].name
    )
    assert found(model) == [
        ("no_optimizer", "head/kernel"),
        ("no_optimizer", "head/bias"),
        ("missing_slot", "norm/gamma"),
        ("misshapen_slot", "norm/beta"),
    ]


def test_variables_that_tensorflow_mirrors_are_read():
    scope = contextlib.nullcontext()
    if keras.backend.backend() == "tensorflow":
        scope = importlib.import_module("tensorflow").distribute.MirroredStrategy(["CPU"]).scope()
    with scope:
        model = network(optimizers.Adam(), fit=False)
        model.optimizer.build(model.trainable_variables)
    assert found(model, steps=0, lr=1e-3) == []


def test_several_optimizers_that_are_not_built_are_unchecked():
    findings = audit_optimizers(network("sgd", fit=False), [optimizers.SGD(), optimizers.SGD()])
    assert [each.kind for each in findings] == ["unchecked"]


def test_slots_that_a_users_optimizer_keeps_in_a_dict_are_found():
    class Mine(optimizers.Optimizer):
        def build(self, variables):
            super().build(variables)
            self.traces = {v.path: self.add_variable_from_reference(v, "trace") for v in variables}

    model, table = network(Mine(0.1), fit=False), OptimizerTable()
    model.optimizer.build(model.trainable_variables)
    table.register(Mine, {"trace": "parameter"})
    assert found(model, table=table) == []


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4])
def test_the_narrow_types_of_the_jax_back_end_are_stored_exactly(tmp_path, dtype):
    assert stored(tmp_path, np.array([1, -3, 7], dtype)).tolist() == [1, -3, 7]

import json

import pytest

from hooklog import HookLogWarning, Logbook, Registry, Rule, Stage
from hooklog.testing import assert_conforms, assert_covers


class Callback:
    on_gpu = False

    def on_train_start(self): ...
    def on_rollout_end(self): ...


class Child(Callback):
    def export_step(self): ...


def test_it_names_the_methods_without_a_rule_inherited_ones_too():
    with pytest.raises(AssertionError, match=r"no rule: Child\.on_rollout_end\.\n"):
        assert_covers(Registry.preset("lightning"), Child)


def test_the_pattern_chooses_the_methods():
    registry = Registry.preset("lightning")
    assert_covers(registry, Callback, Child, pattern="on_train_*")
    with pytest.raises(AssertionError, match="export_step"):
        assert_covers(registry, Callback, Child, pattern="*_step")


def test_several_patterns():
    with pytest.raises(AssertionError, match=r"export_step, Child\.on_rollout_end"):
        assert_covers(Registry.preset("lightning"), Child, pattern=("on_*", "*_step"))


def test_it_warns_if_nothing_matches():
    with pytest.warns(HookLogWarning, match="nothing was checked"):
        assert_covers(Registry(), Child, pattern="before_*")


def test_exact_also_names_the_rules_whose_hook_is_gone():
    hooks = ["on_train_start", "on_rollout_end", "on_renamed", "on_gpu", "opened_by_hand"]
    registry = Registry(dict.fromkeys(hooks, Rule.epoch_only()))
    assert_covers(registry, Callback)
    with pytest.raises(AssertionError, match=r"^These rules have no hook: on_gpu, on_renamed\.\n"):
        assert_covers(registry, Callback, exact=True)
    assert_covers(registry, Callback, pattern="on_train_*", exact=True)


RULES = {"batch": Rule.step_default(), "done": Rule.forbidden("the run is over")}


def loop(rules=RULES, hooks=("batch", "done"), spoil=lambda rows: rows):
    def run(probe):
        records = []
        book = Logbook(Registry(rules), sinks=[records.append])
        with book.epoch():
            for step in range(3):
                for hook in hooks:
                    with book.hook(hook):
                        probe(hook, book.log, step=(step, step), epoch=(0, 2))
                book.end_step()
        return spoil([(f"train/{k}", r.step, v) for r in records for k, v in r.values.items()])

    return run


def test_a_sound_loop_conforms_whatever_else_its_logger_gets():
    assert_conforms(Registry(RULES), loop(spoil=lambda rows: [*rows, ("note", None, "text")]))
    assert_conforms(Registry(RULES), loop(hooks=["batch"]), unreachable=["done"])


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (loop(spoil=lambda rows: rows[1:]), "`batch`, log.on_step=None, on_epoch=None. gave"),
        (loop(spoil=lambda rows: rows + rows[:1]), "gave the rows"),
        (loop(spoil=lambda rows: [(k, s + 1, v) for k, s, v in rows]), "gave the rows"),
        (loop(spoil=lambda rows: [(k, s, v * 1.001) for k, s, v in rows]), "gave the rows"),
        (loop(spoil=lambda rows: [*rows, ("probe9", 0, 1.0)]), r"`done`.* instead of \[\]"),
        (loop(RULES | {"done": Rule.step_default()}), "`done`.* was accepted"),
        (loop(RULES | {"batch": Rule.epoch_only()}), "`batch`.* was refused, though"),
        (loop(RULES | {"done": Rule.forbidden()}), "without a reason"),
        (loop(hooks=["batch"]), "never probed these hooks: done"),
        (loop(hooks=["done"]), "No call was accepted"),
    ],
)
def test_each_kind_of_broken_promise_is_named(run, message):
    with pytest.raises(AssertionError, match=message):
        assert_conforms(Registry(RULES), run)


@pytest.mark.parametrize(("hook", "probed"), [("batch", ["done"]), ("done", ["batch", "done"])])
def test_only_a_forbidden_hook_that_was_not_reached_may_be_excused(hook, probed):
    with pytest.raises(AssertionError, match=f"or have no rule: {hook}"):
        assert_conforms(Registry(RULES), loop(hooks=probed), unreachable=[hook])


def test_a_place_that_is_left_out_is_asked_for():
    with pytest.raises(TypeError, match=r"Pass step=\(group, position\)"):
        assert_conforms(Registry(RULES), lambda probe: probe("batch", lambda *_, **__: None))


def test_a_hook_of_two_stages_is_held_to_the_rule_of_each():
    registry = Registry.from_stages({"train": Stage(step="batch"), "val": Stage(step="batch")})

    def run(probe):
        records = []
        with Logbook(registry, sinks=[records.append]) as book:
            for stage in ("train", "val"):
                for step in range(2):
                    with book.hook("batch", stage=stage):
                        probe("batch", book.log, step=(step, step), epoch=(0, 1), stage=stage)
        return [(key, r.stage_step, value) for r in records for key, value in r.values.items()]

    assert_conforms(registry, run)


def test_an_unreachable_hook_without_a_rule_is_named():
    with pytest.raises(AssertionError, match="have no rule: misspelt"):
        assert_conforms(Registry(RULES), loop(), unreachable=["misspelt"])


def trainer(fault=None):
    """A loop of one weight, with a checkpoint of its own."""

    def train(trial):
        hooked, checkpoint = trial.uses_hooklog, trial.folder / "checkpoint.json"
        book = Logbook(sinks=[trial.sink])
        done, weight = 0, 0.0
        if trial.resumes:
            done, weight, state = json.loads(checkpoint.read_text())
            if fault != "forgets the sums":
                book.load_state_dict(state)
            done -= fault == "repeats a step"
        for epoch in range(max(done - 1, 0) // 4, trial.epochs):
            with book.epoch():
                for step in range(max(done, 4 * epoch), 4 * epoch + 4):
                    batch = trial.samples[step % 4 * 2 :][:2]
                    weight += sum(batch) + (hooked and fault == "trains otherwise")
                    for _ in range(1 + (hooked and fault == "calls twice")):
                        trial.saw("batch")
                    if hooked:
                        trial.log(book.log, batch[:1] if fault == "drops a sample" else batch)
                    book.end_step(0 if fault == "stands still" else None)
                    if step + 1 == trial.save_at:
                        checkpoint.write_text(json.dumps([step + 1, weight, book.state_dict()]))
        return [] if fault == "returns nothing" else [weight]

    return train


def test_a_sound_trainer_passes_the_trials():
    assert_conforms(Registry(RULES), loop(), train=trainer())


@pytest.mark.filterwarnings("ignore::hooklog.HookLogWarning")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            "trains otherwise",
            r"^The weights are \[336.0\] with the adapter, and \[328.0\] without.$",
        ),
        ("calls twice", "^Callback call 9 is 'batch' with the adapter, and None without.$"),
        ("drops a sample", r"^The step values are \[1.0, 4.0,"),
        ("stands still", "^The steps of the step values do not rise"),
        ("repeats a step", "^Resumed after step 3, the step rows are"),
        ("forgets the sums", r"Resumed after step 3, the epoch rows are \[\(0, 52.5\)"),
        ("returns nothing", "no weights"),
    ],
)
def test_each_kind_of_failed_trial_is_named(fault, message):
    with pytest.raises(AssertionError, match=message):
        assert_conforms(Registry(RULES), train=trainer(fault))


def test_there_must_be_something_to_run():
    with pytest.raises(TypeError, match="needs `run`, `train` or both"):
        assert_conforms(Registry(RULES))

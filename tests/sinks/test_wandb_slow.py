import pytest
import wandb

from hooklog import HookLogWarning, InvalidLogError, Record
from hooklog.sinks import TrackerSink, WandbSink
from tests.sinks.loops import SERIES, TWO_COUNTERS, infer, reinforce, train
from tests.sinks.wandb_files import charts


@pytest.fixture(scope="module", autouse=True)
def service(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
            patch.setenv(f"WANDB_{name}", str(tmp_path_factory.mktemp("wandb")))
        yield
        wandb.teardown()


@pytest.fixture
def run(tmp_path):
    settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off")
    with wandb.init(mode="offline", dir=tmp_path, settings=settings) as run:
        yield run


@pytest.fixture
def finish(run, tmp_path):
    def finish():
        run.finish()
        wandb.teardown()  # The service writes the end of the file when it stops.
        return charts(tmp_path)

    return finish


def test_every_series_arrives(run, finish):
    train(WandbSink(run))
    assert finish() == SERIES


def test_beside_a_script_that_logs_without_a_step(run, finish):
    def log_twice(steps):
        run.log({"lr": steps})
        run.log({"lr": -steps})

    train(WandbSink(run), after_step=log_twice)
    found = finish()
    assert [value for _, value in found.pop("lr")] == [1, -1, 2, -2, 3, -3, 4, -4]
    assert found == SERIES


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("before", [False, True])
def test_beside_a_script_that_gives_its_own_step(run, finish, first, before):
    def log(key):
        return lambda steps: run.log({key: steps, "step": -1}, step=steps - 1 + first)

    train(WandbSink(run), log("norm") if before else lambda steps: None, log("lr"))
    found = finish()
    del found["step"]
    own = list(enumerate([1, 2, 3, 4], first))
    assert found == {**SERIES, "lr": own} | ({"norm": own} if before else {})


def test_two_sinks_share_a_run(run, finish):
    trainer, judge = WandbSink(run), WandbSink(run)
    for step in range(3):
        trainer(Record("step", "train", step, step, 0, {"loss": step}))
        judge(Record("epoch", "val", 7, 0, 0, {"score": step}))
    assert finish() == {"loss": [(0, 0), (1, 1), (2, 2)], "val/score": [(7, 0), (7, 1), (7, 2)]}


@pytest.mark.parametrize("pattern", ["val/loss", "val/*", "*"])
def test_the_scripts_own_definition_keeps_its_effect(run, finish, pattern):
    run.define_metric(pattern, summary="min")
    sink = WandbSink(run)
    for step, loss in [(10, 3), (20, 1), (30, 2)]:
        sink(Record("epoch", "val", step, 0, 0, {"loss": loss}))
    run.log({})
    assert dict(run.summary["val/loss"]) == {"min": 1}
    assert finish() == {"val/loss": [(10, 3), (20, 1), (30, 2)]}


@pytest.mark.parametrize("pattern", ["val/loss", "val/*"])
def test_an_axis_that_the_script_gives_after_making_the_sink_stays(run, finish, pattern):
    sink = WandbSink(run)
    wandb.define_metric(pattern, step_metric="val/round")
    for number in (1, 2, 3):
        sink(Record("epoch", "val", 10 * number, 0, 0, {"loss": 5, "round": number}))
        sink(Record("epoch", "train", 10 * number, 0, 0, {"loss": 7}))
    found = finish()
    assert found["val/loss"] == [(1, 5), (2, 5), (3, 5)]
    assert found["loss"] == [(10, 7), (20, 7), (30, 7)]


def test_a_wandb_that_lacks_the_private_method_gets_every_series(run, finish, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(type(run), "_metric_callback")
        sink = WandbSink(run)
    train(sink)
    assert finish() == SERIES


def test_two_counters(run, finish):
    reinforce(WandbSink(run))
    assert finish() == TWO_COUNTERS


def test_the_steps_of_a_stage_that_does_not_train_have_their_own_axis(run, finish):
    infer(WandbSink(run), [5, 5, 6, 7, 8, 9])
    assert finish() == {
        "loss": [(0, 0), (1, 1)],
        "inference/latency": list(enumerate([5, 5, 6, 7, 8, 9])),
    }


def test_keys_that_mean_something_to_wandb(run, finish):
    WandbSink(run)(Record("epoch", "train", 7, 7, 0, {"q*max": 1, "_step": 2, "hooklog/step": 3}))
    WandbSink(run)(Record("epoch", "train", 8, 8, 1, {}))
    assert finish() == {"q_max": [(7, 1)], "train/_step": [(7, 2)], "train/hooklog/step": [(7, 3)]}


def test_the_module_is_not_a_run(run):
    with pytest.raises(InvalidLogError, match="must be a W&B run"):
        WandbSink(wandb)


def test_a_disabled_run_takes_the_values():
    with wandb.init(mode="disabled") as run:
        train(WandbSink(run))
        assert run.summary["best"] == 11


def test_a_tracker_sink_alone_on_the_run(run, finish):
    train(TrackerSink(run.log))
    assert finish() == SERIES


def test_a_tracker_sink_warns_when_wandb_drops_its_values(run, finish):
    with pytest.warns(HookLogWarning, match=r"drops the values of step .*\nUse WandbSink"):
        train(TrackerSink(run.log), after_step=lambda steps: run.log({"lr": steps}))
    assert "loss_epoch" not in finish()

"""A trainer that is interrupted, resumed and terminated, with a real TensorBoard file."""

import ignite.distributed as idist
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver, TensorboardLogger, global_step_from_engine
from ignite.handlers.checkpoint import CheckpointEvents
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hooklog.adapters.ignite import attach

PRESET = "ignite"


def framework_hooks():
    return [event.value for event in (*Events, *CheckpointEvents)]


def scalars(folder):
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    tags = events.Tags()["scalars"]
    return [(tag, point.step, point.value) for tag in tags for point in events.Scalars(tag)]


def run(probe, folder):
    def visit(hook):
        state = engine.state
        iteration = state.iteration + hook.startswith("get_batch")
        epoch = max(state.epoch, 1)
        after_the_epoch = hook in ("terminate", "completed")
        probe(hook, book.log, step=(iteration, iteration), epoch=((epoch, after_the_epoch), epoch))

    def process(engine, batch):
        visit("process_function")
        if engine.state.iteration == 2:
            engine.interrupt()
        if engine.state.iteration == 5:
            engine.terminate_epoch()
        if engine.state.iteration == 9:
            engine.terminate()

    engine = Engine(process)
    engine.register_events(*CheckpointEvents)
    with TensorboardLogger(folder / "board") as logger:
        # Before the handlers that log, which is the order that loses values without hooklog.
        for event in (Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED):
            logger.attach_output_handler(engine, event, tag="train", metric_names="all")
        save = Checkpoint(
            {"net": torch.nn.Linear(1, 1)},
            folder / "saved",
            global_step_transform=global_step_from_engine(engine),
        )
        engine.add_event_handler(Events.EPOCH_COMPLETED, save)
        book = attach(engine)
        for event in (*Events, *CheckpointEvents):
            engine.add_event_handler(event, lambda *_, hook=event.value, **__: visit(hook))
        engine.run(range(3), max_epochs=5)
        engine.run(range(3))
    assert engine.state.iteration == 9

    failing = Engine(lambda engine, batch: 1 / 0)
    log = attach(failing).log
    failing.add_event_handler(Events.EXCEPTION_RAISED, lambda *_: probe("exception_raised", log))
    failing.run([0])
    return scalars(folder / "board")


def train(trial):
    def step(engine, batch):
        sgd.zero_grad()
        net(torch.tensor(batch)[:, None]).square().mean().backward()
        sgd.step()
        if trial.uses_hooklog:
            trial.log(book.log, batch)

    net = torch.nn.Linear(1, 1)
    for parameter in net.parameters():
        torch.nn.init.ones_(parameter)
    sgd, engine = torch.optim.SGD(net.parameters(), 1e-4), Engine(step)
    parts = {"engine": engine, "net": net}
    if trial.uses_hooklog:
        parts["logbook"] = book = attach(engine, sinks=[trial.sink])
    for name in ("first", "second"):
        for event in set(Events) - {Events.EXCEPTION_RAISED, Events.TERMINATE_SINGLE_EPOCH}:
            engine.add_event_handler(event, trial.saw, f"{name} {event.value}")
    if trial.save_at:
        event = Events.ITERATION_COMPLETED(once=trial.save_at)
        engine.add_event_handler(
            event, Checkpoint(parts, DiskSaver(trial.folder, require_empty=False))
        )
    if trial.resumes:
        Checkpoint.load_objects(parts, next(trial.folder.glob("*.pt")))
    own = trial.samples[idist.get_rank() :: idist.get_world_size()]
    batches = [own[at : at + trial.batch_size] for at in range(0, len(own), trial.batch_size)]
    # Ignite resumes with a new pass over the data, so the user skips what it has had.
    engine.run(
        batches[engine.state.iteration % len(batches) :] + batches * 2,
        trial.epochs,
        epoch_length=len(batches),
    )
    return [parameter.item() for parameter in net.parameters()]

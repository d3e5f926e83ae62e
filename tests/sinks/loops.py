"""Small runs that deliver to one sink."""

from hooklog import Logbook, Registry

SERIES = {
    "loss_step": [(0, 0), (1, 1), (2, 2), (3, 3)],
    "loss_epoch": [(1, 0.5), (3, 2.5)],
    "score": [(1, 7), (3, 8)],
    "val/score": [(1, 10), (3, 11)],
    "best": [(3, 11)],
}
TWO_COUNTERS = {
    "return": [(40, 1), (80, 2)],
    "update/loss": [(1, 10), (2, 20), (3, 30), (4, 40)],
}


def logbook(sink):
    return Logbook(Registry.preset("lightning"), sinks=[sink])


def train(sink, before_step=lambda steps: None, after_step=lambda steps: None):
    """Gives `SERIES`. The two functions get the number of steps that are done."""
    with logbook(sink) as book:
        for epoch in range(2):
            with book.epoch("train"):
                for step in (2 * epoch, 2 * epoch + 1):
                    book.log("loss", step, on_epoch=True, hook="training_step")
                    before_step(step + 1)
                    book.end_step()
                    after_step(step + 1)
                with book.epoch("val"):
                    book.log("score", 10 + epoch, hook="validation_step")
                book.log("score", 7 + epoch, hook="on_train_epoch_end")
        book.summary("best", 11)


def reinforce(sink):
    """Gives `TWO_COUNTERS`: environment steps and updates."""
    with logbook(sink) as book:
        for rollout in (1, 2):
            book.log("return", rollout, hook="training_step")
            book.end_step(40 * rollout)
            with book.epoch("update"):
                for update in (2 * rollout - 1, 2 * rollout):
                    book.log("loss", 10 * update, hook="training_step")
                    book.end_step(update)


def infer(sink, latencies):
    """Two training steps, each followed by three steps of a stage that does not train."""
    with logbook(sink) as book:
        for step in range(2):
            book.log("loss", step, hook="training_step")
            book.end_step()
            with book.epoch("inference"):
                for latency in latencies[3 * step : 3 * step + 3]:
                    book.log("latency", latency, hook="training_step")
                    book.end_step()

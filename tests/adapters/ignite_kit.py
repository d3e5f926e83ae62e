"""Ignite's logger without its file."""

from ignite.engine import Events
from ignite.handlers import TensorboardLogger


class Board(TensorboardLogger):
    """`points` has the (step, value) pairs of each tag."""

    def __init__(self):
        self.writer, self.points = self, {}

    def add_scalar(self, tag, value, step):
        self.points.setdefault(tag, []).append((step, value))

    def watch(self, engine, *events, **options):
        for event in events or (Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED):
            tag = event.value.partition("_")[0]
            self.attach_output_handler(engine, event, tag=tag, **{"metric_names": "all"} | options)

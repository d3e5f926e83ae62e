"""Ready-made sinks for a logbook. Any callable that takes a `Record` is a sink too."""

from hooklog.sinks._console import ConsoleSink
from hooklog.sinks._tensorboard import TensorBoardSink
from hooklog.sinks._tracker import TrackerSink

__all__ = ["ConsoleSink", "TensorBoardSink", "TrackerSink"]

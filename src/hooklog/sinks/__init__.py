"""Ready-made sinks for a logbook. Any callable that takes a `Record` is a sink too."""

from hooklog.sinks._console import ConsoleSink
from hooklog.sinks._csv import CsvSink
from hooklog.sinks._jsonl import JsonlSink
from hooklog.sinks._mlflow import MlflowSink
from hooklog.sinks._tensorboard import TensorBoardSink
from hooklog.sinks._tracker import TrackerSink
from hooklog.sinks._wandb import WandbSink

__all__ = [
    "ConsoleSink",
    "CsvSink",
    "JsonlSink",
    "MlflowSink",
    "TensorBoardSink",
    "TrackerSink",
    "WandbSink",
]

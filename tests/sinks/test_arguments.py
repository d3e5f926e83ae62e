import io

import pytest

from hooklog import InvalidLogError
from hooklog.sinks import ConsoleSink, MlflowSink, TrackerSink, WandbSink


def closed_file():
    file = io.StringIO()
    file.close()
    return file


@pytest.mark.parametrize(
    ("sink", "option", "value"),
    [
        (ConsoleSink, "every", "50"),
        (ConsoleSink, "every", None),
        (ConsoleSink, "every", -1),
        (ConsoleSink, "every", float("nan")),
        (ConsoleSink, "file", "log.txt"),
        (ConsoleSink, "file", io.BytesIO()),
        (ConsoleSink, "file", closed_file()),
        (TrackerSink, "log", None),
        (TrackerSink, "log", [].append),
        (TrackerSink, "log", lambda values, global_step: None),
        (WandbSink, "run", None),
        (WandbSink, "run", print),
        (MlflowSink, "run", "a run's id"),
    ],
)
def test_a_bad_argument_is_refused_when_the_sink_is_made(sink, option, value):
    with pytest.raises(InvalidLogError, match=f"`{option}` must be .*\nPass ") as caught:
        sink(**{option: value})
    assert caught.value.option == option

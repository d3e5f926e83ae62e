"""The old name of the reporter, until the sinks have moved."""

from hooklog._core.reporter import Reporter

Warner = Reporter

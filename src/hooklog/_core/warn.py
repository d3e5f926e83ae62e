"""The name under which a validator pickled by hooklog 0.1.0 looks for its reporter."""

from hooklog._core.reporter import Reporter

Warner = Reporter

"""The old names of the kit, until the adapters have moved."""

# mypy: ignore-errors
from hooklog import Registry
from hooklog.integration import AdapterLogbook as Book


def open_logbook(preset, registry, on_violation, sinks, *, publish, packages=()):
    rules = Registry.preset(preset) if registry is None else registry
    return Book(rules, sinks=sinks, on_violation=on_violation, publish=publish, packages=packages)


def forward(sinks, record):
    Book(Registry(), publish=id, sinks=sinks).forward(record)


def configure(book, registry, on_violation, sinks):
    book.configure(registry, on_violation=on_violation, sinks=sinks, group=None)


def epoch_state(book, sync):
    return book.portable_state(sync=sync)


follow, abandon, report, warn = Book.move_to, Book.abandon, Book.report, Book.warn
undelivered, declared, pooled = Book.pending, Book.declared, Book.merge_states
depth_of, stage_of = Book.depth.fget, Book.stage.fget

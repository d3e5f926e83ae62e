"""Decides how an ended step gets to `delivery`.

A step with values on a device is held, until those of many steps can be copied to the host
together. Then it goes to the `Exchange` if there are other ranks, and else straight to `delivery`.
"""

import time
from contextlib import suppress

from hooklog._logbook.combine import waits
from hooklog._logbook.combine.exchange import Exchange
from hooklog._logbook.combine.mailbox import StoreError
from hooklog._logbook.combine.ranks import Ranks, distributed
from hooklog._logbook.combine.shared_steps import SharedSteps
from hooklog._logbook.deliver.delivery import Delivery
from hooklog._logbook.hold.tally import Step, read_tallies
from hooklog._logbook.record import Record


class Router:
    """Takes steps and records to `delivery`, in their order. Callers then call its `finish`.

    Attributes:
        held: The steps that wait for one copy from their device.
        exchange: None until this logbook first needs the other ranks.
        shared_alone: By stage, the shared steps of the open epochs that involve no other rank.
    """

    def __init__(self, ranks: Ranks, delivery: Delivery, window: int | None) -> None:
        self.ranks = ranks
        self.delivery = delivery
        self.window = window
        self.held: list[Step] = []
        self._held_since = 0.0
        self.exchange: Exchange | None = None
        self.shared_alone: dict[str, SharedSteps] = {}

    # The connection to the other ranks

    def connect(self) -> Exchange | None:
        """Return the exchange with the other ranks, if there are any."""
        if self.exchange is not None and self.exchange.mailbox.find_store() is None:
            self.exchange = None  # its group was destroyed while it held no store
        if self.exchange is None and self.ranks.are_several():
            self.exchange = Exchange(self.ranks.open_mailbox(), self.delivery, bool(self.window))
        return self.exchange

    def follow_group(self) -> None:
        """Leave the exchange if its process group has been destroyed."""
        if self.exchange is not None:
            store = self.exchange.mailbox.find_store()
            if store is None or store is not self.ranks.store():
                with suppress(StoreError):
                    self.disconnect(None)

    def disconnect(self, cause: str | None) -> None:
        """Send the last steps, and tell the others the `cause` if it is an error."""
        self.release()
        exchange, self.exchange = self.exchange, None
        if exchange is not None:
            exchange.close(cause)

    # Steps and records

    def is_direct(self) -> bool:
        """Return whether a step whose values are on the host is delivered at once."""
        if self.exchange is not None or self.held:
            return False
        return distributed() is None or not self.ranks.are_several()

    def send_step(self, step: Step) -> None:
        """Hand `step` on, or hold it until many can be copied from their device together."""
        self.delivery.announce_step(step.record.step)
        if not self.held and not (step.tallies and step.is_on_device()):
            self._hand_on(step)
            return
        now = time.monotonic()
        if not self.held:
            self._held_since = now - step.seconds
        self.held.append(step)
        if self.exchange is not None and step.sync:
            self.exchange.owes_steps = True
        is_due = len(self.held) >= waits.HELD_STEPS or now - self._held_since >= waits.HELD
        if is_due or step.is_window:
            self.release()

    def release(self) -> None:
        """Copy the held steps from their devices, all together, and hand them on."""
        if not self.held:
            return
        read_tallies([tally for step in self.held for tally in step.tallies])
        held, self.held = self.held, []
        for step in held:
            self._hand_on(step)
        if self.exchange is not None:
            self.exchange.post()

    def wait_for_steps(self, seconds: float) -> None:
        """Get this rank's steps to the sinks, if the other ranks' come within `seconds`."""
        self.release()
        if self.exchange is not None and not self.exchange.is_idle():
            self.exchange.wait_for_steps(seconds)

    def send(self, record: Record, *, to_sinks: bool) -> None:
        """Deliver a record that needs no more reducing, and that `delivery` has noted."""
        self.delivery.give(record, self.delivery.publishers)
        if to_sinks:
            self.to_sinks(record)

    def to_sinks(self, record: Record) -> None:
        """Give the sinks `record`, after the steps that still wait for other ranks."""
        if self.exchange is not None and self.exchange.merger and not self.exchange.is_idle():
            self.exchange.add_record(record)
        else:
            self.delivery.to_sinks(record, self.delivery.muted)

    def shared_steps(self, stage: str, sync: bool) -> SharedSteps:
        """Return the windows of the epoch of `stage`, or the steps that an adapter has shared."""
        if sync and (exchange := self.connect()):
            return exchange.shared_steps(stage)
        if stage not in self.shared_alone:
            self.shared_alone[stage] = SharedSteps(stage, meetings=None)
        return self.shared_alone[stage]

    def _hand_on(self, step: Step) -> None:
        """Let `read` have a step that is on the host, and post it or deliver it."""
        delivery = self.delivery
        record = step.local_record()
        exchange = self.connect() if step.sync else None
        for tally in step.tallies:
            delivery.announce_rate(record.stage, tally.spec)
        if record.values:
            delivery.note(record)
            delivery.last_local_step = record
            if exchange is None or exchange.merger is None:
                delivery.last_step = record
        if exchange is not None:
            exchange.add(step)
            return
        if step.is_window:
            self.shared_steps(record.stage, sync=False).add(step)
        if record.values:
            self.send(record, to_sinks=self.ranks.writes(step.sync))
        if self.exchange is not None and not self.exchange.is_idle():
            self.exchange.post_if_due(patiently=True)  # the others may be waiting for this rank

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "held": [], "exchange": None}  # the original delivers those

"""The way of an ended step to the sinks: at once, after a copy from a device, or over ranks."""

import time
from contextlib import suppress

from hooklog._logbook.combine import waits
from hooklog._logbook.combine.exchange import Exchange
from hooklog._logbook.combine.mailbox import StoreError
from hooklog._logbook.combine.ranks import Ranks, distributed
from hooklog._logbook.deliver.delivery import Delivery
from hooklog._logbook.hold.step import Step
from hooklog._logbook.record import Record
from hooklog._logbook.take_in.values import read_all


class Courier:
    """Takes steps and records to `delivery`, in their order. Callers then call its `finish`.

    Attributes:
        held: The steps that wait for one copy from their device.
        exchange: None until this logbook first needs the other ranks.
    """

    def __init__(self, ranks: Ranks, delivery: Delivery, window: int | None) -> None:
        self.ranks, self.delivery, self.window = ranks, delivery, window
        self.held: list[Step] = []
        self._held_since = 0.0
        self.exchange: Exchange | None = None

    def connect(self) -> Exchange | None:
        """Return the exchange with the other ranks, if there are any."""
        if self.exchange is not None and self.exchange.mailbox.find_store() is None:
            self.exchange = None  # it was at rest
        if self.exchange is None and self.ranks.are_several():
            self.exchange = Exchange(self.ranks.open_mailbox(), self.delivery, bool(self.window))
        return self.exchange

    def follow_group(self) -> None:
        """Leave the exchange if its process group has been destroyed."""
        store = self.exchange and self.exchange.mailbox.find_store()
        if self.exchange is not None and (store is None or store is not self.ranks.store()):
            with suppress(StoreError):
                self.disconnect(None)

    def rest(self) -> None:
        """Between epochs. A store that outlives its group would break the next one on its port."""
        if self.ranks.outlives_group and self.exchange is not None and self.exchange.is_idle():
            self.exchange.mailbox.let_go()

    def disconnect(self, cause: str | None, *, has_met: bool = False) -> None:
        self.release()
        exchange, self.exchange = self.exchange, None
        if exchange is not None:
            exchange.close(cause, has_met=has_met)

    def is_direct(self) -> bool:
        """Return whether a step whose values are on the host is delivered at once."""
        if self.exchange is not None or self.held:
            return False
        return distributed() is None or not self.ranks.are_several()

    def send_step(self, step: Step) -> None:
        self.delivery.announce(step.record.step)
        if not self.held and (not step.others or all(it.is_on_host() for it in step.unread())):
            self._hand_on(step)
            return
        now = time.monotonic()
        if not self.held:
            self._held_since = now - step.seconds
        self.held.append(step)
        is_due = len(self.held) >= waits.HELD_STEPS or now - self._held_since >= waits.HELD
        if is_due or step.is_window:
            self.release()

    def release(self) -> None:
        """Copy the held steps from their devices, all together, and hand them on."""
        if not self.held:
            return
        read_all(number for step in self.held for number in step.unread())
        held, self.held = self.held, []
        for step in held:
            self._hand_on(step)
        if self.exchange is not None:
            self.exchange.post()

    def wait_for_steps(self, seconds: float = waits.HELD) -> None:
        """Get this rank's steps to the sinks, if the other ranks' come within `seconds`."""
        self.release()
        if self.exchange is not None and not self.exchange.is_idle():
            self.exchange.wait_for_steps(seconds)

    def send(self, record: Record, *, to_sinks: bool) -> None:
        """Deliver a record that needs no more reducing, and that `delivery` has noted."""
        self.delivery.publish(record)
        if to_sinks:
            self.to_sinks(record)

    def to_sinks(self, record: Record) -> None:
        if self.exchange is not None and self.exchange.merger and not self.exchange.is_idle():
            self.exchange.add_record(record)
        else:
            self.delivery.to_sinks(record, self.delivery.muted)

    def _hand_on(self, step: Step) -> None:
        exchange = self.connect() if step.is_shared else None
        record = step.own_record()
        if record.values:
            self.delivery.note(record)
            self.delivery.last_own = record
            if exchange is None or exchange.merger is None:
                self.delivery.last_step = record
            if exchange is None:
                self.send(record, to_sinks=self.ranks.writes(step.is_shared))
        if exchange is not None:
            exchange.add(step)
        elif self.exchange is not None and not self.exchange.is_idle():
            self.exchange.keep_up(patiently=True)  # the others may be waiting for this rank

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "held": [], "exchange": None}  # the original delivers those

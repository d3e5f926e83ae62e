"""The time that an epoch has run, for rates and for the times of steps."""

from time import perf_counter


class Clock:
    """Seconds that stand still during a nested evaluation, and while the job is down.

    Attributes:
        began: When each span began on this clock. That of the epoch begins anew at a flush.
    """

    def __init__(self) -> None:
        self.began = {"step": 0.0, "window": 0.0, "epoch": 0.0}
        self._zero = perf_counter()
        self._paused_at: float | None = None

    def now(self) -> float:
        return perf_counter() - self._zero if self._paused_at is None else self._paused_at

    def seconds(self, span: str) -> float:
        return self.now() - self.began[span]

    def restart(self, *spans: str) -> None:
        """Let `spans` begin now; with none, all three."""
        self.began.update(dict.fromkeys(spans or self.began, self.now()))

    def pause(self) -> None:
        self._paused_at = self.now()

    def resume(self) -> None:
        self._zero = perf_counter() - self.now()
        self._paused_at = None

    def end_step(self) -> float:
        """Return the seconds of the step that ends now."""
        if self._paused_at is not None:
            self.resume()
        now = perf_counter() - self._zero
        seconds = now - self.began["step"]
        self.began["step"] = now
        return seconds

    def save(self) -> dict[str, float]:
        return {span: self.seconds(span) for span in self.began}

    def load(self, seconds: dict[str, float]) -> None:
        now = self.now()
        self.began = {span: now - seconds.get(span, 0.0) for span in self.began}

    def __getstate__(self) -> tuple[dict[str, float], bool]:
        return self.save(), self._paused_at is not None  # another process has another zero

    def __setstate__(self, state: tuple[dict[str, float], bool]) -> None:
        seconds, is_paused = state
        self.began = {span: -so_far for span, so_far in seconds.items()}
        self._zero = perf_counter()
        self._paused_at = 0.0 if is_paused else None

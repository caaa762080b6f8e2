"""How a run ends: at its budget, by a signal, or by a failure here or in another rank."""

from collections.abc import Callable
from contextlib import suppress

from toolkit.errors import InputError, WorkerFailed
from toolkit.parallel.group import Group
from toolkit.run.collecting import Collecting
from toolkit.run.signals import Signals
from toolkit.run.state import RunState
from toolkit.run.writer import Writer


class Ending:
    """A run tells it how far it has come, which decides what is worth saving."""

    def __init__(
        self,
        state: RunState,
        group: Group,
        signals: Signals,
        collecting: Collecting,
        make_writer: Callable[[], Writer],
    ) -> None:
        self._state, self._group, self._signals, self._collecting = state, group, signals, collecting
        self._make_writer = make_writer
        self.writer: Writer | None = None
        self.uses_batches = False
        self.may_have_trained = False
        self.is_in_update = False

    def writer_for_last_save(self) -> Writer | None:
        """A recipe that trains without `batches` has had none until now."""
        if self._state.tracked and not self.uses_batches and self._group.ranks.rank == 0 and not self.writer:
            self.writer = self._make_writer()
        return self.writer

    def before_forced_exit(self, error: BaseException) -> None:
        """Called from the watchdog's thread, when an env will not give the main one back."""
        if self.writer:
            self.writer.abandon(error, not self.is_in_update, self._is_failed_start(error))

    def abandon(self, error: BaseException) -> None:
        """Save. Raises the signal's exit, or another rank's error, if that is the true cause."""
        self._signals.ignore()
        self._group.is_broken = True
        was_signalled = self._signals.received is not None
        cause = error if was_signalled else self._true_cause(error)
        has_nothing_new = not self.may_have_trained and (
            self._state.is_resumed or isinstance(error, InputError)
        )
        if not has_nothing_new:
            with suppress(FloatingPointError):  # there is no good state to save
                self.writer_for_last_save()
        if self.writer:
            self.writer.abandon(
                None if was_signalled else cause, not self.is_in_update, self._is_failed_start(error)
            )
        if was_signalled:
            raise self._signals.exit() from None
        if cause is not error:
            raise cause from None

    def _true_cause(self, error: BaseException) -> BaseException:
        if isinstance(error, RuntimeError):  # as when a collective breaks
            try:
                self._group.raise_failure()
            except WorkerFailed as failure:
                return failure
        return error

    def _is_failed_start(self, error: BaseException) -> bool:
        is_early = isinstance(error, InputError) or not self._collecting.has_started
        return self.uses_batches and is_early and not self.may_have_trained

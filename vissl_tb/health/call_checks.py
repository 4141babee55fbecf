"""Warns of calls to the hook that are valid, but lose points without the program noticing."""

from vissl_tb.common.records import Tags
from vissl_tb.common.reporting import WarningReporter


class CallChecks:
    """Remembers a little about earlier calls. The hook tells it of them, on the thread that makes them."""

    def __init__(self, reporter: WarningReporter, log_frequency: int) -> None:
        self.saved_step = -1  # the last `on_step` before the last `state_dict`
        self.latest_tags: Tags = ()  # those of the last written step; the hook skips the checks for them
        self._reporter, self._log_frequency = reporter, log_frequency
        self._written: set[str] = set()
        self._unwritten: dict[str, int] = {}  # with the step that first had each

    def note_step(self, step: int, tags: Tags, *, is_written: bool) -> None:
        """Note the tags of an `on_step` that differ from `latest_tags`."""
        if is_written:
            self._written.update(tags)
            self.latest_tags = tags
        elif self._written and not self._written.issuperset(tags):
            first_steps = [self._unwritten.setdefault(tag, step) for tag in tags if tag not in self._written]
            if min(first_steps) + 3 * self._log_frequency < step:  # a rare tag may yet meet a written step
                self.warn_of_unwritten_tags()

    def warn_of_unwritten_tags(self) -> None:
        """Warn if a tag has come only at steps that `on_step` does not write."""
        for tag, step in list(self._unwritten.items()):
            if tag not in self._written:
                self._reporter.warn(
                    "unwritten tag",
                    f"{tag!r} is missing from the log: on_step got it at step {step}, but writes only "
                    f"when step % {self._log_frequency} == 0. Use hook.log for such metrics.",
                )
        self._written.update(self._unwritten)  # so that they are not looked at again
        self._unwritten.clear()

    def warn_of_saved_step(self, step: int) -> None:
        self._reporter.warn(
            "saved step",
            f"hook.log was called for step {step} after its checkpoint was saved. A resume will not redo "
            "that step, so a kill could lose the point. Log before saving, or call hook.flush() now.",
        )

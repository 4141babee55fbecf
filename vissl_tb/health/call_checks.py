"""Warns of calls to the hook that are valid, but lose points without the program noticing."""

from vissl_tb.common.records import Tags
from vissl_tb.common.reporting import WarningReporter

_MOST_TAG_SETS = 100  # a program with ever new tags must not fill the memory


class CallChecks:
    """Remembers a little about earlier calls. The hook tells it of them, on the thread that makes them."""

    def __init__(self, reporter: WarningReporter, log_frequency: int) -> None:
        self.saved_step = -1  # the last `on_step` before the last `state_dict`
        self.latest_tags: Tags = ()  # those of the last written step; the hook skips the checks for them
        self._reporter, self._log_frequency = reporter, log_frequency
        self._written: set[Tags] = set()
        self._unwritten: dict[Tags, int] = {}  # with the step that first had them

    def note_step(self, step: int, tags: Tags, *, is_written: bool) -> None:
        """Note the tags of an `on_step` that differ from `latest_tags`."""
        if len(self._written) + len(self._unwritten) > _MOST_TAG_SETS:
            return
        if is_written:
            self._written.add(tags)
            self.latest_tags = tags
        elif (
            tags not in self._written and self._unwritten.setdefault(tags, step) + self._log_frequency < step
        ):
            self.warn_of_unwritten_tags()

    def warn_of_unwritten_tags(self) -> None:
        """Warn if a tag has come only at steps that `on_step` does not write."""
        if not self._written or len(self._written) + len(self._unwritten) > _MOST_TAG_SETS:
            return
        written = {tag for tags in self._written for tag in tags}
        for tags, step in list(self._unwritten.items()):
            if missing := [tag for tag in tags if tag not in written]:
                self._reporter.warn(
                    "unwritten tag",
                    f"{missing[0]!r} is missing from the log: on_step got it at step {step}, but writes only "
                    f"when step % {self._log_frequency} == 0. Use hook.log for such metrics.",
                )
        self._written.update(self._unwritten)  # so that they are not looked at again
        self._unwritten.clear()

    def warn_of_saved_step(self, step: int) -> None:
        self._reporter.warn(
            "saved step",
            f"hook.log was called for step {step} after its checkpoint was saved. A resume will not redo that "
            "step, so a kill could lose the point. Log before saving, or call hook.flush() now.",
        )

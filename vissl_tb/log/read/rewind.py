"""The one rule that says which points a resume has superseded.

The index, the CSV mirror, the projector and every reader ask `Rewind`, so they cannot disagree.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from vissl_tb.log.format.entries import HPARAMS_PREFIX

NEVER = 1 << 63  # above every step


@dataclass(frozen=True)
class Rewind:
    """Supersedes the points before it in the log: from `step` on for all tags, and per tag by `by_tag`.

    A resume at step 5 is `Rewind(5)`. If another writer starts a file with `loss` at step 7, that is
    `Rewind(by_tag={"loss": 7})`. `Rewind()` supersedes nothing.
    """

    step: int = NEVER
    by_tag: Mapping[str, int] = field(default_factory=dict)

    def first_superseded(self, tag: str) -> int:
        """Return the lowest step at which this tag's points are superseded, or `NEVER`."""
        if tag.startswith(HPARAMS_PREFIX):  # both of TensorBoard's servers keep a run's first ones
            return NEVER
        return min(self.step, self.by_tag.get(tag, NEVER))

    def supersedes(self, tag: str, step: int) -> bool:
        return step >= self.first_superseded(tag)

    @property
    def is_for_all_tags(self) -> bool:
        return self.step != NEVER

    @property
    def lowest_step(self) -> int:
        """Return the step below which no tag loses a point."""
        return min([self.step, *self.by_tag.values()])

    def affected(self, tags: Collection[str]) -> Iterable[str]:
        """Return those of `tags` that may lose points, without visiting the others."""
        return tags if self.is_for_all_tags else [tag for tag in self.by_tag if tag in tags]

    def combined_with(self, other: "Rewind") -> "Rewind":
        """Return a rewind that supersedes all that either of the two does."""
        lowered = {tag: min(step, self.by_tag.get(tag, NEVER)) for tag, step in other.by_tag.items()}
        return Rewind(min(self.step, other.step), {**self.by_tag, **lowered})


class UpcomingRewinds:
    """The rewinds that are still ahead of a reader who goes through a log for the second time.

    A point survives unless `combined` supersedes it. Call `pass_one` on reaching each rewind.
    """

    def __init__(self, rewinds: Sequence[Rewind]) -> None:
        self._step = NEVER
        self._by_tag: dict[str, int] = {}
        self._undo: list[Rewind] = []  # for each rewind, last first: the limits that it has lowered
        for rewind in reversed(rewinds):
            before = {tag: self._by_tag.get(tag, NEVER) for tag in rewind.by_tag}
            self._undo.append(Rewind(self._step, before))
            self._step = min(self._step, rewind.step)
            self._by_tag.update({tag: min(step, before[tag]) for tag, step in rewind.by_tag.items()})
        self.combined = Rewind(self._step, self._by_tag)

    def pass_one(self) -> None:
        if self._undo:
            before = self._undo.pop()
            self._by_tag.update(before.by_tag)
            self.combined = Rewind(before.step, self._by_tag)

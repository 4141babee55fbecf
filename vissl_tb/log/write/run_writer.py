"""Writes one run, which is one folder of event files: begins an attempt, rewinds, and adds points."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event

from vissl_tb.common.file_names import ASIDE_PREFIX
from vissl_tb.common.records import OnRepeat
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.log.format.decoder import Decoder
from vissl_tb.log.format.entries import ALERTS_TAG, TIMED_PREFIXES, Points, new_points
from vissl_tb.log.format.events import framed, hparams_note, note_event
from vissl_tb.log.format.framing import frame
from vissl_tb.log.format.notes import (
    AlertNote,
    ClockNote,
    FirstRewindNote,
    HparamsNote,
    Note,
    NoteBody,
    ReopenNote,
    RewindNote,
    make_note,
    masked_alert,
)
from vissl_tb.log.format.scalars import layout_of, with_clock
from vissl_tb.log.read.history import History
from vissl_tb.log.read.overview import LogOverview
from vissl_tb.log.read.resume import Plan
from vissl_tb.log.read.timeline import NEVER, Rewind
from vissl_tb.log.write import rewinds
from vissl_tb.log.write.copies import BranchCopier, HistoryDraft, archive_run, next_archive
from vissl_tb.log.write.gate import Actions, Addition, Gate
from vissl_tb.log.write.ownership import RunSettings, await_tags_of_siblings, tags_of_siblings
from vissl_tb.log.write.repeats import RepeatFilter
from vissl_tb.log.write.run_file import RunFile


class RunWriter:
    """One attempt's access to one run. The `add_*` methods only encode, and `store` writes.

    Only the event log's thread uses it. A sub-run is given its `main` run.
    """

    def __init__(
        self,
        directory: Path,
        settings: RunSettings,
        reporter: WarningReporter,
        main: "RunWriter | None" = None,
    ) -> None:
        self.directory, self.settings, self.reporter, self._main = directory, settings, reporter, main
        self.listeners: list[Callable[[Path, Points | Rewind], None]] = []  # the CSV mirror and the projector
        self.file: RunFile = RunFile(
            directory, settings, reporter, self._rewritten, main.file if main else None
        )
        self.previous_end = self.overview.end
        self.archive: Path | None = None  # where this attempt has kept the run that it found
        self.history_copies = 0
        self._decoder = Decoder()
        self._has_clock = self._has_siblings = False
        self.has_other_hparams = False  # this attempt has changed some
        self._new_hparams: HparamsNote | None = None
        self._blocked: tuple[Plan, Actions] | None = None  # a plan whose archive could not be made yet
        self._backlog: list[Addition] = []  # what has come since

        if settings.start.parent and any(not it.parent for it in self.overview.attempts[:1]):
            reporter.warn("branch", f"{directory} holds a run that is no branch; give BRANCH another name")
        history = History.of(directory, self.overview)
        self._siblings_at_start = tags_of_siblings(self.overview, settings)
        self._start = make_note(settings.start, wall_time=settings.began_at)
        self._add(self._start)
        self._repeats = RepeatFilter(directory, self.overview, settings.start_step, reporter)
        self._copier = BranchCopier(directory, reporter)
        self._gate: Gate | None = None
        if settings.start_step is not None or settings.infers_start:
            aside = directory / f"{ASIDE_PREFIX}{self.overview.attempt_count}"
            protect, main_gate = self._protect_siblings, main._gate if main else None
            self._gate = Gate(
                history,
                lambda: self.overview,
                settings.start,
                settings.origin or directory,
                aside,
                protect,
                main_gate,
            )

    @property
    def overview(self) -> LogOverview:
        return self.file.overview

    @property
    def awaits_start(self) -> bool:
        """Return whether the attempt has named a start to which the run is not rewound yet."""
        return self._gate is not None and self._gate.named_step is not None

    def reopen(self, settings: RunSettings, reporter: WarningReporter, main: "RunWriter | None") -> None:
        """Go on with the attempt after `close`, for the process's next writer."""
        self.settings, self._main = replace(settings, start=self.settings.start), main
        self.reporter = self.file.reporter = reporter
        self.listeners, self.archive, self.file.began_at = [], None, self.file.written
        self._repeats = RepeatFilter(self.directory, self.overview, None, reporter)
        if self._gate is not None:
            self._gate.reopen(partial(History.of, self.directory, self.overview))
        self.add_note(ReopenNote())

    def add_scalars(self, points: Points, on_repeat: OnRepeat) -> None:
        """Encode the points that are not repeats."""
        if self._blocked is None and (self._gate is None or self._gate.settled.issuperset(points.tags)):
            self._append_scalars(points, on_repeat)
        else:
            layout_of(points.tags)  # raises now, and not after the points were held
            self._pass_through_gate(Addition(points, on_repeat))

    def add_event(self, event: Event, on_repeat: OnRepeat, clock: int | None = None) -> None:
        """Encode a finished event, unless it is a repeat."""
        points = next(self._decoder.points_of(event), None)
        if points is None:
            self.file.add(framed(event))
        else:
            self._pass_through_gate(Addition(points._replace(clock=clock), on_repeat, event))

    def add_note(self, body: NoteBody) -> None:
        if isinstance(body, ClockNote):
            if self._gate is not None:
                self._gate.first_clock = body.step
                self._poll()
            self._has_clock = True
        if isinstance(body, AlertNote):
            body = masked_alert(body)
        self._add(make_note(body))

    def settle(self, *, is_closing: bool) -> None:
        """Decide on a named start, because a checkpoint is about to rely on it, or on all at the close."""
        if self._gate is not None and (is_closing or self.awaits_start):
            self._poll(is_final=True)
            if is_closing and self._gate.has_waiting_points:
                self._tell_of_aside(
                    "this process did not resume the training, so its points at earlier steps"
                )

    def store(self, *, sync: bool = False) -> None:
        """Write what was added, and take in the results of background work."""
        if self._blocked is not None:
            self._unblock(*self._blocked)
        self._poll()
        self.file.write(sync=sync)
        if self._gate is not None:
            self._gate.store(sync=sync)
        if not self.awaits_start and (copied := self._copier.result(self.overview)) is not None:
            if isinstance(copied, HistoryDraft):
                self.file.adopt(copied)
                self.history_copies += 1
            else:
                self.add_note(copied)
            self.file.write(sync=sync)
        self.file.check_for_damage(is_last_chance=False)

    def finish(self, seconds: float) -> None:
        """Do the work that cannot be left for later, waiting at most `seconds` for a branch's history."""
        self.file.check_for_damage(is_last_chance=True)
        self._copier.wait(self.overview, seconds)

    def close(self) -> None:
        if self._gate is not None:
            self._gate.close()
        self.file.close()

    def _pass_through_gate(self, addition: Addition) -> None:
        if self._blocked is not None:
            self._backlog.append(addition)
        elif self._gate is None:
            self._append(addition)
        else:
            self._act(self._gate.add(addition))

    def _poll(self, *, is_final: bool = False) -> None:
        if self._gate is not None and self._blocked is None:
            self._gate.has_other_hparams = self.has_other_hparams
            self._act(self._gate.poll(is_final=is_final))
        if self._new_hparams is not None and self._blocked is None and not self.awaits_start:
            attempt = self.overview.attempts[-1]
            has_step = self._has_clock or attempt.last_step is not None
            if attempt.is_training and (has_step or not self.has_other_hparams):
                self._add(make_note(self._new_hparams))
                self._new_hparams = None

    def _act(self, actions: Actions) -> None:
        for action in actions:
            if isinstance(action, Addition):
                self._append(action)
                continue
            try:
                self._keep_archive(action)
            except OSError:  # nothing is hidden until its copy exists; `store` tries again, and reports it
                self._blocked = action, actions
                return
            self._rewind(action)
        if self._gate is not None and self._gate.aside_tags:
            tag = next(iter(self._gate.aside_tags))
            self._tell_of_aside(f"{tag!r} went back to a step that would hide its curve, so such points")

    def _unblock(self, plan: Plan, rest: Actions) -> None:
        self._keep_archive(plan)
        self._blocked, backlog, self._backlog = None, self._backlog, []
        self._rewind(plan)
        self._act(rest)
        for addition in backlog:
            self._pass_through_gate(addition)

    def _keep_archive(self, plan: Plan) -> None:
        """Keep the run as this attempt found it, if the plan asks for that. Once is enough."""
        if not plan.archives or self.archive is not None:
            return
        main = self._main
        if main is not None and main.archive is not None:
            target = main.archive / self.directory.relative_to(main.directory)
        else:
            target = next_archive(self.directory)
        self.file.owner.check()
        if archive_run(self.directory, target, self.file.began_at):
            self.file.move_to_new_file()
        self.archive = target
        before = next((it for it in reversed(self.overview.attempts[:-1]) if it.is_training), None)
        if main is None and (
            before is None or before.ended or not plan.starts_over
        ):  # an early kill is routine
            what = "starts from the beginning" if plan.starts_over else "goes back to an earlier step"
            message = f"this run {what}, so the one before is kept as {target.name} in {self.directory}"
            self.reporter.warn("restart", message)

    def _rewind(self, plan: Plan) -> None:
        """Encode a plan's rewinds, and its note."""
        overview, start_step = self.overview, plan.start_step
        by_tag = rewinds.with_superseded_points(plan.rewinds, overview)
        archive = os.path.relpath(self.archive, self.directory) if plan.archives and self.archive else ""
        if not (by_tag or archive) and start_step in (None, overview.attempts[-1].start_step):
            by_tag, start_step = {}, None
        shared_step = None
        if by_tag and start_step is not None and self._may_rewind_all_tags():
            shared_step = start_step if rewinds.covers_all_tags(start_step, by_tag, overview) else None
        if shared_step is not None:
            self.file.add(rewinds.placeholders(shared_step, by_tag, overview))
            self._add(make_note(FirstRewindNote(), shared_step))
            by_tag = {tag: step for tag, step in by_tag.items() if step != shared_step}
        if by_tag or archive or start_step is not None:
            self.file.add(rewinds.tag_rewinds(by_tag, overview, self._last_kept_points(by_tag)))
            # A sibling's latest points would be taken for leftovers of the run that is started over.
            goes_on = bool(archive) and (self._has_siblings or not plan.starts_over)
            note = RewindNote(by_tag, start_step, archive, goes_on)
            self._add(make_note(note, shared_step, self.settings.began_at if plan.starts_over else None))
            self._repeats.note_rewind(overview, start_step)
        if by_tag or shared_step is not None:
            for listener in self.listeners:
                listener(self.directory, Rewind(NEVER if shared_step is None else shared_step, by_tag))

    def _may_rewind_all_tags(self) -> bool:
        return self.settings.takes_over and self._siblings_at_start is None

    def _last_kept_points(self, by_tag: dict[str, int]) -> dict[str, Points]:
        """Find the points to repeat in place of placeholders, which mislead a script that reads its log."""
        if self._gate is None or not self.settings.is_shared:
            return {}
        history, found = self._gate.history, {}
        plain = {tag for tag in history.tags if not tag.startswith(TIMED_PREFIXES)}
        plain -= {*history.unordered, *self.overview.non_scalar_tags}
        with suppress(OSError):
            limits = {
                tag: step for tag, step in by_tag.items() if tag in plain and history.tags[tag].stride >= 1
            }
            found = history.last_points_below(limits)
        return found

    def _protect_siblings(self, plan: Plan, logged_tags: set[str]) -> set[str]:
        """Take from a plan the tags that living siblings log, or may be about to. Return the former."""
        if self._gate is None or not (plan.rewinds or plan.starts_over):
            return set()
        theirs = self._siblings_at_start
        with suppress(OSError):
            if theirs is not None or self.file.has_unknown_files():
                self._gate.store(sync=False)  # asking may take a second
                if (now := await_tags_of_siblings(self.directory, self.settings)) is not None:
                    theirs = now | (theirs or set())
        if theirs is None:
            return set()
        self._has_siblings = True
        # If a sibling's file sorts before ours, our rewind would also hide what it has yet to write.
        own = plan.rewinds.keys() if self.settings.takes_over else logged_tags
        plan.replaceable |= plan.rewinds
        plan.rewinds = {tag: step for tag, step in plan.rewinds.items() if tag in own and tag not in theirs}
        plan.archives &= bool(plan.rewinds or (logged_tags - theirs) & self._gate.history.tags.keys())
        return theirs

    def _tell_of_aside(self, which_points: str) -> None:
        assert self._gate is not None
        message = f"{which_points} are in the run {self._gate.aside_directory}. Nothing is lost."
        self.reporter.warn("aside", message)

    def _append(self, addition: Addition) -> None:
        points, on_repeat, event = addition
        if event is None:
            self._append_scalars(points, on_repeat)
            return
        if points.tags[0] == ALERTS_TAG or self._repeats.fresh(points, self.overview, on_repeat):
            points = self._on_own_clock(points)
            self.overview.add_points(points)
            self.file.add(frame(with_clock(event.SerializeToString(), points.clock)))
            if hparams := hparams_note(event):
                self.overview.apply(make_note(hparams))
        elif (
            isinstance(hparams := hparams_note(event), HparamsNote) and self._gate is not None
        ):  # an evaluation changes none
            self._replace_hparams(hparams)

    def _append_scalars(self, points: Points, on_repeat: OnRepeat) -> None:
        if points.clock is not None:
            points = self._on_own_clock(points)
        layout, added = layout_of(points.tags), [points]
        if points.step > self._repeats.top and not layout.has_repeats:
            self._repeats.top = points.step
        else:
            if on_repeat == "replace" and (stale := self._repeats.replaced_by(points, self.overview)):
                self._rewind(Plan(dict.fromkeys(stale, points.step)))
            events = self._repeats.fresh(points, self.overview, on_repeat)
            added = [points._replace(tags=tuple(fresh), values=tuple(fresh.values())) for fresh in events]
        for part in added:
            step, wall_time, tags, values, _, clock = part
            if self.settings.joins_scalars:
                payload = (layout if part is points else layout_of(tags)).encode(step, wall_time, values)
                self.file.add(frame(payload if clock is None else with_clock(payload, clock)))
            else:
                for tag, value in zip(tags, values, strict=True):
                    self.file.add(
                        frame(with_clock(layout_of((tag,)).encode(step, wall_time, (value,)), clock))
                    )
            self.overview.add_points(part)
            for listener in self.listeners:
                listener(self.directory, part)

    def _on_own_clock(self, points: Points) -> Points:
        """Drop the points' clock unless it says something."""
        step, wall_time, tags, values, scalar, clock = points
        if self._has_clock and clock != step:
            return points
        return new_points(step, wall_time, tags, values) if scalar else points._replace(clock=None)

    def _replace_hparams(self, hparams: HparamsNote) -> None:
        """Hold new hyperparameters until any archive has the old ones. Changed ones also need a step."""
        pending = self._new_hparams
        old, given = (
            json.loads(it or "{}")
            for it in (pending.as_json if pending else self.overview.hparams_json, hparams.as_json)
        )
        if old | given != old:
            self.has_other_hparams |= any(old[name] != given[name] for name in old.keys() & given.keys())
            self._new_hparams = HparamsNote(json.dumps(old | given, sort_keys=True), replaces=True)

    def _add(self, note: Note) -> None:
        for change in self.overview.timeline().interpret([note]):
            self.overview.apply(change)
        self.file.add(framed(note_event(note)))

    def _rewritten(self, own_records: bytes) -> bytes:
        """Return the attempt's records for a new file, after a rewind of those that readers have seen."""
        overview = self.overview
        start = replace(self.settings.start, is_rewrite=True, readable_tag_count=overview.readable_tag_count)
        summaries = overview.summaries.items()
        own = {tag: it.first_step for tag, it in summaries if it.attempt == overview.attempt_count}
        opening = [
            framed(note_event(self._start._replace(body=start))),
            rewinds.tag_rewinds(own, overview, {}),
            framed(note_event(make_note(RewindNote(own)))),
        ]
        old_start, self._start = framed(note_event(self._start)), self._start._replace(body=start)
        later_records = own_records.partition(old_start)[2]
        return b"".join([*opening, *rewinds.without_unknown_placeholders(later_records, overview)])

import pytest

from vissl_tb.common.file_names import INDEX_NAME
from vissl_tb.common.typed_json import to_json
from vissl_tb.log.format.entries import ForeignFile, Points
from vissl_tb.log.format.notes import Note, StartNote, make_note
from vissl_tb.log.read.index import load_index
from vissl_tb.log.read.overview import LogOverview
from vissl_tb.log.read.timeline import AttemptStart, Rewind, Timeline

from support.ramps import log_ramp


def point(step, tag="a"):
    return Points(step, 1.0, (tag,), (0.5,))


def outline(*entries):
    changes = Timeline().interpret(entries)
    return [it.number if isinstance(it, AttemptStart) else it for it in changes]


@pytest.mark.parametrize(("start_step", "cuts"), [(5, [Rewind(5)]), (None, [])])
def test_our_attempts_begin_at_their_notes(start_step, cuts):
    notes = make_note(StartNote(), 0), make_note(StartNote(), start_step)
    assert outline(notes[0], point(7), notes[1], point(5)) == [1, Rewind(0), point(7), 2, *cuts, point(5)]


def test_in_another_writers_file_each_tags_first_point_cuts_it():
    entries = [ForeignFile(1.0), ForeignFile(2.0), point(5), point(6), point(6, "b")]
    of_a, of_b = Rewind(by_tag={"a": 5}), Rewind(by_tag={"b": 6})
    assert outline(*entries) == [1, of_a, point(5), point(6), of_b, point(6, "b")]
    assert outline(ForeignFile(1.0), Note(3, 1.0, True, None)) == [1, Rewind(3)]


def test_an_attempt_that_starts_over_keeps_its_number():
    notes = [
        make_note(StartNote(is_rewrite=is_rewrite), 0, wall_time)
        for is_rewrite, wall_time in ((0, 5), (1, 5), (1, 6))
    ]
    assert outline(*notes) == [1, Rewind(0), 1, Rewind(0), 2, Rewind(0)]


def test_the_ledger_knows_how_high_a_rewound_tag_may_reach():
    overview = LogOverview()
    for change in Timeline().interpret(
        [make_note(StartNote(), 0), point(7), point(2, "b"), make_note(StartNote(), 5)]
    ):
        overview.apply(change)
    assert overview.latest == {"a": None, "b": (2, 0.5)}
    assert [overview.highest(tag) for tag in "abc"] == [4, 2, None]


def test_writing_and_scanning_give_the_same_ledger(started, log_dir):
    for start in (0, 5, 3):
        with started(start) as hook:
            log_ramp(hook, start, start + 8)
            hook.writer.add_scalars("group", {"a": 1}, start)
    saved = load_index(log_dir)
    (log_dir / INDEX_NAME).unlink()
    scanned = load_index(log_dir)
    for index in (saved, scanned):
        index.overview.step_ranges = None
        del index.overview.latest["Job/goodput"]  # one has float32, and one float64
        del index.overview.summaries["Job/goodput"]
    assert len(saved.overview.attempts) == 3
    assert to_json(saved.overview) == to_json(scanned.overview)
    assert saved.extents == scanned.extents

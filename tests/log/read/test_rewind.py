"""Everything that reads or mirrors a log must supersede the same points."""

import csv
import io

from torch.utils.tensorboard import SummaryWriter

from vissl_tb import read_scalars
from vissl_tb.log.read.index import load_index

from support.commands import command
from support.logs import csv_curve, event_files, raw_points
from support.ramps import ramp


def test_all_readers_agree_on_a_rewind_of_one_tag(started, tmp_path, log_dir):
    with started(csv=True) as hook:
        for step in range(10):
            hook.log(step, {"a": step, "b": step})
    with SummaryWriter(tmp_path / "stock") as stock:  # it resumes `a` alone
        stock.add_scalar("a", 3, 3)
    event_files(tmp_path / "stock")[0].rename(f"{event_files(log_dir)[0]}.stock")
    started(None, csv=True).close()

    expected = {"a": ramp(4), "b": ramp(10)}
    assert {tag: read_scalars(log_dir)[tag] for tag in "ab"} == expected
    rows = list(csv.DictReader(io.StringIO(command("export", log_dir))))
    exported = {
        tag: [(int(it["step"]), float(it["value"])) for it in rows if it["tag"] == tag] for tag in "ab"
    }
    assert exported == expected
    command("compact", log_dir, tmp_path / "clean")
    assert {tag: raw_points(tmp_path / "clean", tag) for tag in "ab"} == expected
    overview = load_index(log_dir).overview
    assert [overview.highest(tag) for tag in "ab"] == [3, 9]
    assert overview.step_ranges.points_at(log_dir, 7) == {"b": 7}
    # The mirror holds only what was logged while it was on.
    assert {tag: csv_curve(log_dir, tag) for tag in "ab"} == {"a": ramp(3), "b": ramp(10)}

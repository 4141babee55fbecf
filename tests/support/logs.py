"""Reading logs with TensorBoard's own code and the csv module, never with ours."""

import csv

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

BUILT_IN = ("Speed/", "Memory/", "Job/", "System/")


def event_files(log_dir):
    return sorted(log_dir.glob("*tfevents*"))


def accumulator(log_dir):
    return EventAccumulator(
        str(log_dir), dict.fromkeys(["scalars", "histograms", "images", "tensors"], 0)
    ).Reload()


def curves(log_dir):
    found = accumulator(log_dir)
    tags = [tag for tag in found.Tags()["scalars"] if not tag.startswith(BUILT_IN)]
    every = {tag: [(point.step, point.value) for point in found.Scalars(tag)] for tag in tags}
    return {tag: curve for tag, curve in every.items() if curve}


def histogram_steps(log_dir, tag):
    return [point.step for point in accumulator(log_dir).Histograms(tag)]


def raw_points(log_dir, tag):
    """Superseded ones too."""
    return [point for path in event_files(log_dir) for point in raw_points_in(path, tag)]


def raw_points_in(event_file, tag):
    events = LegacyEventFileLoader(str(event_file)).Load()
    values = [(event.step, value) for event in events for value in event.summary.value]
    return [(step, it.simple_value) for step, it in values if it.tag == tag and it.HasField("simple_value")]


def csv_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def csv_curve(log_dir, tag):
    header, *rows = csv_rows(log_dir / "csv" / f"{tag.replace('/', '_')}.csv")
    assert header == ["step", tag.rpartition("/")[2]]
    return [(int(step), float(value)) for step, value in rows]


def histograms(log_dir):
    found = accumulator(log_dir)
    tags = found.Tags()["histograms"]
    return {tag: [(it.step, it.histogram_value) for it in found.Histograms(tag)] for tag in tags}

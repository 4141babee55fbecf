"""Writes the report of some folders to a file."""

from collections.abc import Callable, Sequence
from pathlib import Path

from vissl_tb.analysis.folders import common_folder
from vissl_tb.analysis.jobs import job_reports
from vissl_tb.common.extras import import_extra
from vissl_tb.common.files import replacing
from vissl_tb.report.page import render_report


def write_report(
    folders: Sequence[Path],
    output: Path,
    patterns: Sequence[str] = (),
    group_by: Sequence[str] = (),
    x_tag: str | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> None:
    import_extra("matplotlib", "report", "vissl-tb report")  # before the long work
    with replacing(output.resolve()) as file:
        reports = job_reports(*folders, on_progress=on_progress)
        title = common_folder(folders).resolve().name
        file.write(render_report(title, reports, patterns, group_by, x_tag, on_progress).encode())

"""`read_dataframe`, which reads all runs under a folder into one pandas table."""

import os
from collections.abc import Iterable
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from vissl_tb.analysis.curves import read_columns
from vissl_tb.analysis.folders import check_patterns, logs_under, matches
from vissl_tb.analysis.metrics import Hparams, parse_hparams
from vissl_tb.common.extras import import_extra
from vissl_tb.log.format.notes import HparamsNote, Note

if TYPE_CHECKING:
    import pandas


def read_dataframe(
    path: str | os.PathLike[str], tags: str | Iterable[str] | None = None
) -> "pandas.DataFrame":
    """Read the scalars of all runs below a folder, without superseded points.

    This needs the extra `[pandas]`.

    Args:
        path: A folder with any writer's logs in or below it.
        tags: Shell-style patterns, such as `["val/*"]`. The default is all tags.

    Returns:
        A row for each point, with the columns `run, tag, step, wall_time, value`, and a column
        `hparams/<key>` for each hyperparameter. `run` is the log's path below `path`.

    Raises:
        ImportError: If pandas is not installed.
        ValueError: If the folder has no log, or a pattern matches no tag.
    """
    pd, folder = import_extra("pandas", "pandas", "read_dataframe"), Path(path)
    patterns = None if tags is None else [tags] if isinstance(tags, str) else list(tags)
    seen: set[str] = set()

    @cache
    def is_wanted(tag: str) -> bool:
        seen.add(tag)
        return patterns is None or matches(tag, patterns)

    curves: list[tuple[Path, str]] = []
    arrays: dict[str, list[np.ndarray]] = {"step": [], "wall_time": [], "value": []}
    hparams: dict[Path, Hparams] = {}
    for log in logs_under(folder):
        notes: list[Note] = []
        for tag, column in sorted(
            read_columns(log, is_wanted, joins_scalars=False, on_note=notes.append).items()
        ):
            curves.append((log, tag))
            arrays["step"].append(np.array(column.steps, np.int64))
            arrays["wall_time"].append(np.array(column.wall_times, np.float64))
            arrays["value"].append(np.array(column.values, np.float64))
        hparams[log] = parse_hparams(log, _stored_hparams(notes))
    check_patterns(patterns or (), seen)
    hparams, lengths = _shared_within_jobs(hparams), [len(steps) for steps in arrays["step"]]
    keys = sorted(set(chain.from_iterable(hparams.values())))
    per_curve = {
        "run": [str(log.relative_to(folder)) for log, _ in curves],
        "tag": [tag for _, tag in curves],
        **{f"hparams/{key}": [hparams[log].get(key) for log, _ in curves] for key in keys},
    }
    columns = {name: pd.Series(values).array.repeat(lengths) for name, values in per_curve.items()}
    columns |= {name: np.concatenate(parts or [np.zeros(0)]) for name, parts in arrays.items()}
    names = ["run", "tag", *arrays, *(f"hparams/{key}" for key in keys)]
    frame: pandas.DataFrame = pd.DataFrame({name: columns[name] for name in names}, copy=False)
    return frame


def _stored_hparams(notes: list[Note]) -> str | None:
    stored = None
    for note in notes:
        if isinstance(note.body, HparamsNote) and (stored is None or note.body.replaces):
            stored = note.body.as_json
    return stored


def _shared_within_jobs(own: dict[Path, Hparams]) -> dict[Path, Hparams]:
    """Fill in missing hyperparameters: from the folder that torch's writer makes for them, or the job's."""
    inside: dict[Path, list[Hparams]] = {}
    for log, hparams in own.items():
        if hparams:
            inside.setdefault(log.parent, []).append(hparams)
    shared: dict[Path, Hparams] = {}
    for log, hparams in own.items():  # outer ones come first
        nested = inside.get(log, [])
        agreed = nested[0] if nested and all(it == nested[0] for it in nested) else {}
        shared[log] = hparams or agreed or next((shared[it] for it in log.parents if it in shared), {})
    return shared

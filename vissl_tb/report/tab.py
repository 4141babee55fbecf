"""Serves the tab "Jobs". No request names a path, so it can serve nothing from outside the log folders."""

import os
import re
import threading
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from vissl_tb.common.file_names import HEARTBEAT_NAME, INDEX_NAME, SUBMITTED_NAME
from vissl_tb.common.reporting import InputError, logger
from vissl_tb.log.format.entries import is_loss

_SEARCH_WAIT_SEC = 0.5  # TensorBoard's page waits for `is_active`
_FRESH_SEC = 5.0
_URL = re.compile(r"[a-zA-Z][0-9a-zA-Z.]*://")


class JobsTab:
    """Finds our logs under TensorBoard's folders, and renders them. Requests come on several threads."""

    def __init__(self, logdir: str, logdir_spec: str) -> None:
        self._folders = _named_folders(logdir, logdir_spec)
        self._has_found_logs = False
        self._search: threading.Thread | None = None
        self._lock = threading.Lock()
        self._page, self._fresh_until = "", 0.0
        self._indexes: dict[Path, Any] = {}  # so that a refresh reads only what is new

    def has_our_logs(self) -> bool:
        """Return whether a search has found a log of ours.

        It runs on a thread, as the folders may be huge.
        """
        if not self._has_found_logs and not (self._search and self._search.is_alive()):
            self._search = threading.Thread(target=self._look_for_logs, name="vissl_tb search", daemon=True)
            self._search.start()
            self._search.join(_SEARCH_WAIT_SEC)
        return self._has_found_logs

    def serve_script(self, environ: Any, start_response: Any) -> Iterable[bytes]:
        script = files("vissl_tb.report").joinpath("templates/tab.js").read_text()
        return _respond(start_response, "200 OK", "text/javascript", script)

    def serve_jobs(self, environ: Any, start_response: Any) -> Iterable[bytes]:
        try:
            with self._lock:  # so that many viewers cost one reading, and one question to SLURM
                if (started := time.monotonic()) >= self._fresh_until:
                    self._page = self._render()
                    self._fresh_until = time.monotonic() + max(_FRESH_SEC, 4 * (time.monotonic() - started))
        except Exception:
            logger.exception("vissl_tb: the tab Jobs has failed")
            return _respond(
                start_response, "500 Internal Server Error", "text/plain", "see TensorBoard's output"
            )
        return _respond(start_response, "200 OK", "text/html", self._page)

    def _look_for_logs(self) -> None:
        ours = {INDEX_NAME, HEARTBEAT_NAME, SUBMITTED_NAME}
        walks = (names for _, folder in self._folders for _, _, names in os.walk(folder))
        self._has_found_logs = any(not ours.isdisjoint(names) for names in walks)

    def _render(self) -> str:
        # Only now, as `is_active` is asked at every start.
        from vissl_tb.analysis.experiments import experiments_under
        from vissl_tb.cluster.slurm import REFRESH_SEC
        from vissl_tb.report.page import render_tab

        experiments, runs, losses = [], {}, {}
        for prefix, folder in self._folders:
            with suppress(InputError):  # it has no log yet
                for it in experiments_under(folder, max_age_sec=REFRESH_SEC, indexes=self._indexes):
                    if prefix or len(self._folders) > 1:
                        it.name = f"{prefix or folder}/{it.name}"
                        for job in it.all_jobs:
                            job.main.name = f"{prefix or folder}/{job.name}"
                    own = (run for job in it.all_jobs for run in job.runs if run.is_counted)
                    runs[it.name] = [
                        "/".join(filter(None, [prefix, os.path.relpath(run.log, folder)])) for run in own
                    ]
                    losses[it.name] = sorted({tag for _, tag in it.tags.values() if is_loss(tag)})
                    experiments.append(it)
        # TensorBoard shows only one of the runs that folders with no name give the same name.
        uses = Counter(run for names in runs.values() for run in names)
        clear = [name for name in runs if all(uses[run] == 1 for run in runs[name])]
        return render_tab(experiments, {name: (_one_of(runs[name]), _one_of(losses[name])) for name in clear})


def _one_of(names: list[str]) -> str:
    """Return a pattern for JavaScript that matches just these names, or any name if there is none."""
    escaped = [re.sub(r"[\\^$.*+?()\[\]{}|]", r"\\\g<0>", name) for name in names]
    return f"^({'|'.join(escaped)})$" if names else ""


def _named_folders(logdir: str, logdir_spec: str) -> list[tuple[str, Path]]:
    """Return TensorBoard's folders, each with its name. `--logdir_spec` has the form `name:path,path`."""
    named = [("", logdir)] if logdir else []
    for entry in logdir_spec.split(",") if logdir_spec else ():
        has_name = ":" in entry and not entry.startswith("/") and not _URL.match(entry)
        name, _, path = entry.partition(":") if has_name else ("", "", entry)
        named.append((name, path))
    return [(name, Path(path).expanduser()) for name, path in named if not _URL.match(path)]


def _respond(start_response: Any, status: str, kind: str, text: str) -> list[bytes]:
    body = text.encode()
    headers = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
    headers["Content-Security-Policy"] = "default-src 'none'"  # TensorBoard warns of HTML without one
    start_response(
        status, [*headers.items(), ("Cache-Control", "no-store"), ("X-Content-Type-Options", "nosniff")]
    )
    return [body]

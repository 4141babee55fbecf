"""TensorBoard's two servers, asked over HTTP."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from support.processes import wait_for

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Board:
    def __init__(self, logdir, kind, *flags):
        """With no `logdir`, the `flags` must name the logs."""
        self.kind = kind
        self._output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        samples = ",".join(f"{plugin}=100000" for plugin in ("scalars", "histograms", "images", "text"))
        command = [sys.executable, "-m", "tensorboard.main", *flags, "--host=127.0.0.1"]
        command += [f"--logdir={logdir}"] if logdir else []
        command += ["--port=0", f"--load_fast={str(kind == 'rust').lower()}", "--reload_interval=1"]
        self._process = subprocess.Popen(
            [*command, f"--samples_per_plugin={samples}"],
            stdout=subprocess.DEVNULL,
            stderr=self._output,
            start_new_session=True,
        )

    @cached_property
    def url(self):
        return wait_for(lambda: re.search(r"http://127.0.0.1:\d+", self._printed()))[0]

    def _printed(self):
        printed = Path(self._output.name).read_text()
        assert self._process.poll() is None, (
            f"the {self.kind} server exited with {self._process.poll()}: {printed}"
        )
        return printed

    def get(self, route, **query):
        try:
            with _direct.open(
                f"{self.url}/data/{route}?{urllib.parse.urlencode(query)}", timeout=30
            ) as reply:
                return json.load(reply)
        except (urllib.error.URLError, ConnectionError):
            self._printed()
            return None

    def scalars(self, run, tag):
        return [
            (step, value) for _, step, value in self.get("plugin/scalars/scalars", run=run, tag=tag) or ()
        ]

    def histograms(self, run, tag):
        """Each step, with the largest value."""
        found = self.get("plugin/histograms/histograms", run=run, tag=tag) or ()
        return [(step, buckets[-1][1]) for _, step, buckets in found]

    def texts(self, run, tag):
        """Each step, with the words that the page shows."""
        found = self.get("plugin/text/text", run=run, tag=tag) or ()
        return [(it["step"], " ".join(re.sub("<.*?>", " ", it["text"]).split())) for it in found]

    def image_steps(self, run, tag):
        return [it["step"] for it in self.get("plugin/images/images", run=run, tag=tag) or ()]

    def sessions(self):
        request = {"startIndex": 0, "sliceSize": 100, "allowedStatuses": [0, 1, 2, 3], "colParams": []}
        return (self.get("plugin/hparams/session_groups", request=json.dumps(request)) or {}).get(
            "sessionGroups"
        )

    def expect(self, ask, expected):
        """The servers reload in the background, so this asks until the answer is right."""
        assert expected
        deadline = time.monotonic() + 40
        while (found := ask(self)) != expected and time.monotonic() < deadline:
            time.sleep(0.2)
        assert found == expected, f"in the {self.kind} server"

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._output.close()


@contextmanager
def boards(logdir):
    with ExitStack() as stack:
        started = []
        for kind in ("rust", "python"):
            started.append(Board(logdir, kind))
            stack.callback(started[-1].stop)
        for board in started:
            wait_for(lambda board=board: board.get("environment"))
        yield started

"""Ideas that have one home stay there. import-linter checks the layers; this checks the rest."""

import re

import pytest

from support.processes import ROOT

SOURCES = {
    str(path.relative_to(ROOT / "vissl_tb")): path.read_text() for path in ROOT.glob("vissl_tb/**/*.py")
}


@pytest.mark.parametrize(
    ("pattern", "homes"),
    [
        (r"signal\.signal\(", {"cluster/signals.py"}),
        (r"\"(tb_logs|vissl_tb\.(index|owner|pulse)|events\.out)", {"common/file_names.py"}),
        (
            r"SIGKILL",
            {"drill/injected_signal.py", "launching/follow.py", "watch/delivery.py"},
        ),  # these end what we started
        (
            r"\b(trainer|fit_loop|epoch_loop|callback|pl\.core\.module)\._[a-z]",
            {"integrations/lightning/internals.py"},
        ),
        (r"detect_ranks\(\)\.rank\b", {"cluster/ranks.py"}),
    ],
)
def test_an_idea_has_one_home(pattern, homes):
    assert {name for name, source in SOURCES.items() if re.search(pattern, source)} == homes

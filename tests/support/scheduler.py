"""Stand-ins for SLURM's commands, which print fixed lines."""

import os


def fake_slurm(folder, monkeypatch, **printed):
    """Put commands of these names first on the PATH. Return a function that lists the calls so far."""
    (programs := folder / "bin").mkdir(exist_ok=True)
    (programs / "calls").write_text("")
    for name, text in printed.items():
        (programs / f"{name}.txt").write_text(text and f"{text}\n")
        (programs / name).write_text(f'#!/bin/sh\necho {name} >> "{programs}/calls"; cat "$0.txt"')
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{os.environ['PATH']}")
    return lambda: (programs / "calls").read_text().split()

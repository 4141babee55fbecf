import psutil
import pytest

from vissl_tb.health import system

MIB = 1 << 20


@pytest.mark.parametrize(
    ("line", "job", "files"),
    [
        ("0::/job/step/task", "job", ("memory.max", "memory.current", "file", "shmem")),
        (
            "4:memory:/job/step/task",
            "memory/job",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache", "total_shmem"),
        ),
    ],
)
def test_memory_is_relative_to_the_jobs_limit(tmp_path, monkeypatch, line, job, files):
    limit, use, cache, shared = files
    (tmp_path / "own").write_text(f"7:cpu:/other\n{line}\n")
    monkeypatch.setattr(system, "CGROUPS", tmp_path)
    monkeypatch.setattr(system, "OWN_CGROUPS", tmp_path / "own")
    assert system.memory_percent() == pytest.approx(psutil.virtual_memory().percent, abs=10)

    (tmp_path / job / "step").mkdir(parents=True)
    for folder, most in ((tmp_path / job, 100 * MIB), (tmp_path / job / "step", "max")):
        (folder / limit).write_text(f"{most}\n")
        (folder / use).write_text(f"{99 * MIB}\n")
        (folder / "memory.stat").write_text(f"{cache} {10 * MIB}\n{shared} {6 * MIB}\n")
    assert system.memory_percent() == 95

import pytest

from support.processes import DEMO_CONFIG, PROGRAMS, cli

pytestmark = pytest.mark.slow


@pytest.fixture
def drill(tmp_path):
    def run(*arguments, code):
        (tmp_path / "count.yaml").write_text("ENTRYPOINT: jobs:count\nMODE: ''")
        done = cli(
            "drill",
            *arguments,
            code=code,
            cwd=tmp_path,
            env={"PYTHONPATH": str(PROGRAMS), "TMPDIR": str(tmp_path)},
        )
        assert not (tmp_path / "runs").exists()
        return done.stdout + done.stderr

    return run


@pytest.mark.parametrize("options", [["--kills=2"], ["--kills=1", "--signal=TERM"]])
def test_the_demo_resumes_exactly(drill, options):
    assert "resumes exactly: " in drill(DEMO_CONFIG, "DEMO.STEPS=200", *options, code=0)


def test_a_demo_that_forgets_its_optimizer_is_caught(drill):
    report = drill(DEMO_CONFIG, "DEMO.STEPS=200", "ENTRYPOINT=jobs:forgetful_demo", "--kills=1", code=1)
    assert "First difference: Training/Loss at step 155" in report
    assert "resume at step 150, which points to optimizer" in report


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        (["MODE=silent"], 1, "logged nothing"),
        (["MODE=bulk"], 1, "ended before it could be killed"),
        (["MODE=random"], 1, "not deterministic"),
        (["MODE=unflushed"], 1, "not on disk when a checkpoint was saved"),
        (["MODE=unsaved"], 1, "nothing was resumed"),
        (["MODE=rounding", "--rtol=1e-3", "--signal=TERM"], 0, "within rtol"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_each_outcome_is_explained(drill, arguments, code, text):
    assert text in drill("count.yaml", "--kills=1", *arguments, code=code)

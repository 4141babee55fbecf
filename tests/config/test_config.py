import codecs

import pytest

from vissl_tb import ConfigError, TensorboardHook, load_config

from support.processes import cli, python

CLEAN = """\
LOG_FREQUENCY: 5
CHECKPOINT:
  DIR: données/実験
HOOKS:
  TENSORBOARD_SETUP:
    USE_TENSORBOARD: true
    FLUSH_EVERY_N_MIN: 0.5
    JOB_ID: "123_4"
OPTIMIZER:
  LR: 0.001
"""


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        (tmp_path / "train.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(tmp_path / "train.yaml", overrides)

    return load


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("true", '"True"'),
        CLEAN.replace("0.5", "5e-1").replace("0.001", "1e-3").replace(": 5\n", ": 5.0\n"),
        CLEAN.replace('"123_4"', "123_4"),
        CLEAN + "SLURM:\nMONITORING: {}\n",
        "config:\n" + "".join(f"  {line}\n" for line in CLEAN.splitlines()),
        CLEAN.replace("    USE_TENSORBOARD: true", "    <<: {USE_TENSORBOARD: true, JOB_ID: other}"),
    ],
)
def test_a_file_as_people_save_or_type_it(load, content):
    clean = load(CLEAN)
    assert (clean.HOOKS.TENSORBOARD_SETUP.JOB_ID, clean.OPTIMIZER.LR, clean.SLURM.USE_SLURM) == (
        "123_4",
        1e-3,
        False,
    )
    assert load(content) == clean


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "cp1252"])
def test_another_encoding_is_named_as_the_cause(load, encoding):
    with pytest.raises(ValueError, match=r"train\.yaml:1: not UTF-8 text; save it as UTF-8"):
        load("# caf\xe9\nLR: 1".encode(encoding))


def test_text_that_yaml_would_take_for_a_number(load):
    cfg = load(
        "HOOKS: {TENSORBOARD_SETUP: {JOB_ID: 0123}}\n"
        "SLURM: {ADDITIONAL_PARAMETERS: {time: 1:30:00}}\nD: 2026-01-01"
    )
    assert TensorboardHook.from_config(cfg).log_dir.name == "0123"
    assert (cfg.SLURM.ADDITIONAL_PARAMETERS.time, cfg.D) == ("1:30:00", "2026-01-01")


def test_our_keys_beside_vissls_root_and_a_users_own_config_section(load):
    cfg = load("ENTRYPOINT: a:b\nconfig: {LOG_FREQUENCY: 3}")
    assert (cfg.ENTRYPOINT, cfg.LOG_FREQUENCY, "config" in cfg) == ("a:b", 3, False)
    assert load("config: {width: 3}").config.width == 3


def test_bases_and_overrides(load, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "a.yaml").write_text("_BASE_: b.yaml\nOWN: {A: 1}")
    (tmp_path / "sub" / "b.yaml").write_text("OWN: {A: 0, B: 2, C: [1]}\nLOG_FREQUENCY: 3")
    overrides = ["OWN.B=0.5", "config.OWN.C=[1e-3, x]", "SLURM.COMMENT=run #2: a=b"]
    cfg = load("_BASE_: [sub/a.yaml]\nOWN:", *overrides, "SLURM.ADDITIONAL_PARAMETERS.gres=gpu:1")
    assert (cfg.OWN, cfg.LOG_FREQUENCY) == ({"A": 1, "B": 0.5, "C": [0.001, "x"]}, 3)
    assert (cfg.SLURM.COMMENT, cfg.SLURM.ADDITIONAL_PARAMETERS) == ("run #2: a=b", {"gres": "gpu:1"})
    assert load("").SLURM.ADDITIONAL_PARAMETERS == {}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("content", "overrides", "texts"),
    [
        (
            CLEAN.replace("USE_TENSORBOARD", "USE_TENSORBORD"),
            [],
            [":6:", "USE_TENSORBORD", "USE_TENSORBOARD?"],
        ),
        (CLEAN.replace("USE_TENSORBOARD", "use_tensorboard"), [], [":6:", "USE_TENSORBOARD?"]),
        (CLEAN.replace("TENSORBOARD_SETUP", "TENSORBOARD_SETPU"), [], [":5:", "HOOKS.TENSORBOARD_SETUP?"]),
        (CLEAN.replace("TENSORBOARD_SETUP", "tensorboard_setup"), [], [":5:", "HOOKS.TENSORBOARD_SETUP?"]),
        (CLEAN.replace("HOOKS", "HOOK"), [], ["HOOKS.TENSORBOARD_SETUP?"]),
        (CLEAN.lower(), [], ["wrong case"]),
        ("TENSORBOARD_SETUP: {USE_TENSORBOARD: true}", [], [":1:", "HOOKS.TENSORBOARD_SETUP?"]),
        ("SLRUM: {USE_SLURM: true}", [], ["SLURM.USE_SLURM?"]),
        ("SLURM: {PARTITON: a}", [], ["PARTITION?"]),
        (CLEAN.replace("JOB_ID", "LOG_FREQUENCY"), [], [":8:", "at the top of the config"]),
        ("SLURM: {NUM_NODES: 2}", [], ["but under DISTRIBUTED"]),
        ("SLURM: true", [], ["SLURM must be a section"]),
        ("SLURM: {NAME: a, NAME: b}", [], ["SLURM.NAME is repeated"]),
        (CLEAN + "HOOKS: {}", [], [":11:", "HOOKS is repeated"]),
        ('SLURM: {COMMENT: "a\\nrm -r b"}', [], ["COMMENT must be one line"]),
        ("LOG_FREQUENCY: 0", [], ["LOG_FREQUENCY must be a whole number from 1"]),
        ("LOG_FREQUENCY: often", [], ["'often'"]),
        ("CHECKPOINT: {DIR: 's3://bucket'}", [], ["URL"]),
        (CLEAN.replace("true", "1.5"), [], ["true or false"]),
        ("A:\n\tB: 1", [], [":2:", "tab"]),
        ("CHECKPOINT:\n\xa0\xa0DIR: x", [], [":2:", "no-break space"]),
        ("LOG_FREQUENCY:\xa05", [], [":1:", "no-break space"]),
        ("DISTRIBUTED: {BACKEND: glo}", [], ["BACKEND must be auto, gloo"]),
        ("A: [1", [], [":1:"]),
        ("A: !!python/name:os.system", [], ["not supported"]),
        ("A: \x01", [], ["not allowed"]),
        ("- a", [], ["KEY: value"]),
        (b"A: 1\nB: \xe9", [], [":2:", "UTF-8"]),
        ("_BASE_: train.yaml", [], ["cycle"]),
        ("_BASE_: gone.yaml", [], ["gone.yaml"]),
        ("#" * 2**20 + "\n", [], ["1 MB"]),
        ("A: " + "[" * 100_000, [], ["nests"]),
        ("A: &a [*a]", [], ["nests"]),
        (BOMB, [], ["expands"]),
        (CLEAN, ["LOG_FREQUENCI=1"], ["LOG_FREQUENCY?"]),
        (CLEAN, ["CSV=true"], ["HOOKS.TENSORBOARD_SETUP.CSV?"]),
        (CLEAN, ["LOG_FREQUENCY"], ["KEY=VALUE"]),
        (CLEAN, ["LOG_FREQUENCY=-2"], ["from 1"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) and value else "",
)
def test_a_mistake_gives_one_line_that_names_it(load, content, overrides, texts):
    with pytest.raises(ConfigError) as raised:
        load(content, *overrides)
    (line,) = str(raised.value).splitlines()
    assert all(text in line for text in ["train.yaml", *texts]), line


@pytest.mark.parametrize("name", ["train.yaml", "missing.yaml"])
def test_the_command_exits_with_2_and_submits_nothing(tmp_path, name):
    (tmp_path / "train.yaml").write_text(CLEAN.replace("JOB_ID", "JOBID"), encoding="utf-8")
    (line,) = cli("launch", name, cwd=tmp_path, code=2).stderr.splitlines()
    assert name in line
    assert [path.name for path in tmp_path.iterdir()] == ["train.yaml"]


@pytest.mark.slow
def test_non_ascii_paths_in_the_c_locale(tmp_path):
    (tmp_path / "é.yaml").write_text(CLEAN, encoding="utf-8")
    source = """
        import vissl_tb
        with vissl_tb.TensorboardHook.from_config(vissl_tb.load_config("\\xe9.yaml")) as hook:
            hook.on_start(0)
    """
    python(source, cwd=tmp_path, env={"LC_ALL": "C"})
    assert (tmp_path / "données" / "実験" / "tb_logs" / "123_4").is_dir()


@pytest.mark.parametrize(
    ("content", "meant"),
    [
        ("DISTRIBUTED: {NUM_NODE: 2}", "DISTRIBUTED.NUM_NODES"),
        ("CHECKPOINT: {DRI: a}", "CHECKPOINT.DIR"),
        ("LOG_FREQENCY: 1", "LOG_FREQUENCY"),
        ("HOOKS: {LOG_PARAMS: false}", "HOOKS.TENSORBOARD_SETUP.LOG_PARAMS"),
    ],
)
def test_a_near_miss_outside_the_closed_sections_warns_once(load, warned, content, meant):
    TensorboardHook.from_config(load(f"{content}\nOWN: {{DIRS: 1}}"))
    assert len(warned()) == len(warned(f"did you mean {meant}?")) == 1


def test_a_section_that_is_never_turned_on_warns_once(load, warned):
    section = "HOOKS: {TENSORBOARD_SETUP: {CSV: true}}"
    TensorboardHook.from_config(load(section, "HOOKS.TENSORBOARD_SETUP.USE_TENSORBOARD=false"))
    assert not warned()
    TensorboardHook.from_config(load(section))
    TensorboardHook.from_config({"HOOKS": {"TENSORBOARD_SETUP": {"CSV": True}}})
    assert len(warned()) == len(warned("nothing will be logged")) == 2

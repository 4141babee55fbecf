"""No secret is stored, shown or sent, and no file is more readable or more exposed than it was."""

import json
import os
import stat
import subprocess
import sys

import pytest

import vissl_tb
from vissl_tb.common import secrets
from vissl_tb.common.secrets import masked, masked_command, masked_value
from vissl_tb.log.layout import Submission, write_submission

from support.children import Child
from support.commands import command
from support.logs import event_files

SECRET = "Zq8xW3mK9pL2vN7rT5yB"  # made up


def leaky_job(folder, masks):
    """Plant another secret in each input."""
    if not masks:  # as an earlier release did
        for module in list(sys.modules.values()):
            for name, plain in (
                ("masked", str),
                ("masked_value", lambda _, it: it),
                ("masked_values", dict),
                ("masked_command", " ".join),
            ):
                if getattr(module, "__name__", "").startswith("vissl_tb") and hasattr(module, name):
                    setattr(module, name, plain)
    secrets._learn_own_secrets.cache_clear()
    sys.argv = ["train.py", "--hf-token", f"{SECRET}1", f"--db-pass={SECRET}2", "--max-tokens", "4096"]
    os.environ["WANDB_API_KEY"] = f"{SECRET}3"
    with pytest.raises(OSError), vissl_tb.TensorboardHook(folder, csv=True) as hook:
        nested = {"api_key": f"{SECRET}4", "url": f"https://me:{SECRET}5@example.org/x"}
        hook.log_hparams({"logger": nested, "tokenizer": "gpt2", "eos_token": "</s>"})
        hook.log_hparams({"secrets": {"wandb": f"{SECRET}9"}})
        hook.on_start(0)
        hook.on_step(0, {"loss": 1.0})
        hook.writer.add_hparams({"password": f"{SECRET}6"}, {"score": 1})
        hook.alert(f"cannot reach slack://T0/B0/{SECRET}7")
        nameless = f"{SECRET}1 and {SECRET}3" if masks else ""
        raise OSError(f"401 for {{'Authorization': 'Bearer {SECRET}8'}}: {nameless}")


@pytest.mark.slow
@pytest.mark.parametrize("masks", [True, False])
def test_a_secret_in_any_input_reaches_no_output(tmp_path, masks):
    Child(leaky_job, folder := tmp_path / "ckpt", masks).result()
    stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert (SECRET.encode() in stored) is not masks
    (out := tmp_path / "out").mkdir()
    shown = command("why", folder) + command("runs", folder, "--json") + command("runs", folder, "--hparams")
    shown += vissl_tb.read_dataframe(folder).to_csv()
    command("report", folder, "-o", out / "report.html")
    shown += command("watch", folder, "--once", "--state", out / "state", "--command", f"cat > {out}/sent")
    shown += "".join(path.read_text() for path in out.iterdir())
    assert "401" in (out / "sent").read_text() and SECRET not in shown
    assert all(text in shown for text in ("--max-tokens 4096", "gpt2", "</s>"))


@pytest.mark.parametrize(
    "words",
    [
        ["--alert-url", f"https://discord.com/api/webhooks/1234567890/{SECRET}"],
        ["--notify-url", f"tgram://123456789:{SECRET}/42"],
        ["--passphrase", SECRET],
        ["--api-keys", SECRET],
        [f"AZURE=BlobEndpoint=x;SharedAccessSignature=sv=1&sig={SECRET}"],
        ["--header", f"X-Api-Key {SECRET}"],
        ["--config", json.dumps({"hub": {"token": SECRET}})],
        [f"HF_TOKEN_2={SECRET}"],
        ["--config", json.dumps({"secrets": {"a": "b", "wandb": SECRET}})],
        [f"api_keys=['a', '{SECRET}']"],
        [repr(subprocess.CalledProcessError(1, ["hf", "login", "--token", SECRET]))],
        ["-c", f"curl -u me:{SECRET} https://example.org"],
        ["--request", json.dumps(json.dumps({"token": SECRET}))],
        [f"-----BEGIN PRIVATE KEY-----\nabc\n{SECRET}\n-----END PRIVATE KEY-----"],
    ],
)
def test_each_kind_of_secret_is_masked_in_a_command_and_in_text(monkeypatch, words):
    for mask, given in ((masked_command, words), (masked, " ".join(words))):
        monkeypatch.setattr(secrets, "_known", set())
        assert SECRET not in mask(given) and "***" in mask(given)


def test_ordinary_names_and_text_stay():
    for name, value in (
        ("max_tokens", "a"),
        ("pad_token", "<pad>"),
        ("sort_key", "loss"),
        ("use_auth", True),
        ("special_token_2", "<a>"),
    ):
        assert masked_value(name, value) == value
    for text in (
        "KeyError: 'loss'",
        "Missing key(s) in state_dict",
        "s3://bucket/data",
        "the next token is x",
        "['token', 'mask'] in python -u train.py",
    ):
        assert masked(text) == text


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "unit", ["a", "token", "token=", 'key="', "a://", "-key ", "hf_", "bearer ", "key={", "-u a"]
)
def test_a_megabyte_of_near_misses_is_masked(unit):
    assert len(masked(unit * (10**6 // len(unit)))) < 2 * 10**6


def test_an_output_keeps_its_mode_and_is_never_a_part_of_a_log(started, tmp_path, log_dir):
    with started(csv=True) as hook:
        hook.on_step(0, {"loss": 1.0})
    for name, output in (("export", tmp_path / "a.csv"), ("report", tmp_path / "a.html")):
        output.touch(0o600)
        command(name, log_dir, "-o", output)
        assert output.stat().st_size and stat.S_IMODE(output.stat().st_mode) == 0o600
        (tmp_path / name).symlink_to(event_files(log_dir)[0])
        for own in (event_files(log_dir)[0], tmp_path / name, log_dir / "csv" / "loss.csv"):
            assert "a part of a log" in command(name, log_dir, "-o", own, code=2)
    command("watch", log_dir, "--once", "--state", tmp_path / "private" / "state")
    assert [stat.S_IMODE(it.stat().st_mode) for it in tmp_path.glob("private/s*")] == [0o600]


def test_links_in_a_log_lead_no_write_outside(started, tmp_path, log_dir):
    (log_dir / "csv").mkdir(parents=True)
    (victim := tmp_path / "victim").write_text("step,a\n5,5\ntorn")
    for name in ("vissl_tb.pulse", "vissl_tb.owner", ".vissl_tb.index.draft", "csv/a.csv"):
        (log_dir / name).symlink_to(victim)
    with started(csv=True, timeout_sec=0.5) as hook:
        hook.log(0, {"a": 1})
    assert vissl_tb.read_scalars(log_dir)["a"] == [(0, 1)] and victim.read_text() == "step,a\n5,5\ntorn"


@pytest.mark.parametrize(("name", "is_shown"), [("notes.txt", False), ("4101_0_log.err", True)])
def test_only_a_jobs_own_output_is_shown(tmp_path, name, is_shown):
    (tmp_path / name).touch(0o600)
    (tmp_path / name).write_text("the last line\n")
    (tmp_path / "result").write_bytes(b"error")
    submission = Submission("", "4101", stderr=str(tmp_path / name), result=str(tmp_path / "result"))
    write_submission(tmp_path / "tb_logs" / "4101", submission)
    assert ("the last line" in command("why", tmp_path)) is is_shown

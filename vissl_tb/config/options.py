"""A hook's options, checked, and their names in a config."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vissl_tb.cluster.jobs import explain_job
from vissl_tb.cluster.paths import absolute, log_directory
from vissl_tb.cluster.schedulers import Job
from vissl_tb.config.checking import settings_of
from vissl_tb.config.schema import HOOK_KEYS

_KEY_OF = {
    "checkpoint_dir": "DIR",
    "enabled": "USE_TENSORBOARD",
    "activations_every_n_iters": "MONITOR_ACTIVATION_STATISTICS",
    "log_root": "LOG_DIR",
}  # any other option's key is its name in upper case
_KEYS = {path[-1]: key for path, key in HOOK_KEYS.items()}
_OPTIONAL = ("log_root", "job_id", "job_resolver", "run_name")  # None where the key has its default


@dataclass
class Options:
    checkpoint_dir: str
    enabled: bool
    log_frequency: int
    log_params: bool
    log_params_gradients: bool
    log_params_every_n_iters: int
    activations_every_n_iters: int
    flush_every_n_min: float
    log_root: str | None
    job_id: str | None
    job_resolver: str | None
    follow_checkpoint: bool
    run_name: str | None
    standalone: bool
    append: bool
    csv: bool
    timeout_sec: float
    strict: bool

    @classmethod
    def checked(cls, arguments: Mapping[str, Any]) -> "Options":
        values = {name: _parsed(name, arguments[name]) for name in cls.__annotations__}
        # Made absolute now, since programs change their directory.
        for name in ("checkpoint_dir", "log_root"):
            values[name] = values[name] and absolute(values[name])
        return cls(**values)

    @classmethod
    def from_config(cls, cfg: Mapping[Any, Any]) -> "Options":
        settings = settings_of(cfg, HOOK_KEYS)
        return cls.checked({name: settings[_KEY_OF.get(name, name.upper())] for name in cls.__annotations__})

    def explain_job(self, env: Mapping[str, str] = os.environ) -> tuple[Job, str]:
        return explain_job(env, self.job_id, self.job_resolver)

    def log_directory(self, job_id: str) -> Path:
        return log_directory(self.checkpoint_dir, job_id, self.log_root, self.run_name)


def _parsed(name: str, value: Any) -> Any:
    key = _KEYS[_KEY_OF.get(name, name.upper())]
    if name in _OPTIONAL and (value is None or value == key.default):
        return None
    try:
        return key.parse(value)
    except ValueError as error:
        raise ValueError(f"{name} must be {error}; it is {value!r}") from None

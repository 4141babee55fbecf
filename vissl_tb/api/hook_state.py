"""What a hook keeps in a checkpoint. It is one JSON string under one key, so that any format can hold it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_VERSION = 1


class HookState(NamedTuple):
    """Names the log that belongs to a checkpoint, and says how far that log had come."""

    job_id: str | None = None
    last_step: int | None = None  # the highest that was logged
    # With these, `on_step` writes after a resume just what an unbroken run would.
    clock: int | None = None
    written_tags: Sequence[str] = ()
    branch: str | None = None

    def to_dict(self) -> dict[str, str]:
        return {"state": json.dumps({"version": _VERSION, **self._asdict()})}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "HookState":
        try:
            fields = json.loads(saved["state"])
            version, state = fields["version"], cls(fields["job_id"], fields["last_step"])
            state = state._replace(
                clock=fields.get("clock"), written_tags=[*map(str, fields.get("written_tags", ()))]
            )
            state = state._replace(branch=str(fields.get("branch") or "") or None)
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"this is not what a TensorboardHook's state_dict returns: {error!r}") from None
        if version != _VERSION:
            raise ValueError(f"the hook's state has format version {version!r}; upgrade vissl_tb to load it")
        if not (
            isinstance(state.job_id, str | None) and all(isinstance(it, int | None) for it in state[1:3])
        ):
            raise ValueError(f"the hook's state is damaged: {saved['state']!r}")
        return state

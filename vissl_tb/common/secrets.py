"""Masks the secrets in a command line, before it is stored in a log that others may read."""

import re
import shlex
from collections.abc import Sequence

_MASK = "***"
_LONGEST = 4000
# A name counts if it ends in one of these words, so `--hf-token` does and `--max-tokens` does not.
_NAME = r"[\w.-]*(?:token|secret|password|passwd|pwd|key|credentials?|auth|authorization|webhook|notify)"
_OPTION = re.compile(rf"--?{_NAME}", re.IGNORECASE)
_ASSIGNMENT = re.compile(rf"""(\b{_NAME}["']?\s*[=:]\s*|bearer\s+)("[^"]*"|'[^']*'|\S.*)""", re.IGNORECASE)
_URL_USER = re.compile(r"(?<=://)[^/\s]+(?=@)")
_URL_QUERY = re.compile(r"(://[^\s?]*\?|://hooks\.[^/\s]*/)\S+")
_KNOWN_TOKEN = re.compile(r"\b(hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AKIA)[\w-]{16,}")


def masked_command(words: Sequence[str]) -> str:
    """Join a command line as a shell would take it, with `***` for each value that looks like a secret."""
    masked = []
    for previous, word in zip(["", *words], words, strict=False):
        if _OPTION.fullmatch(previous) and not word.startswith("--"):
            masked.append(_MASK)
            continue
        word = _KNOWN_TOKEN.sub(_MASK, _URL_USER.sub(_MASK, word[:_LONGEST]))
        masked.append(_ASSIGNMENT.sub(rf"\1{_MASK}", _URL_QUERY.sub(rf"\1{_MASK}", word)))
    return shlex.join(masked)[:_LONGEST]

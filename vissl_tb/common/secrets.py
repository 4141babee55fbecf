"""Masks secrets in text, before it is stored, and again before it is shown or sent, as old logs hold them.

Each pattern begins at a fixed word and looks at each character a bounded number of times, so the time is
linear in the text.
"""

import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TypeVar

MASK = "***"
_LONGEST_COMMAND = 4000
_SHORTEST_KNOWN, _MOST_KNOWN = 8, 100
_T = TypeVar("_T")

# A name counts if it ends in one of these words, so `--hf-token` does, and `max_tokens` does not.
_WORD = (
    r"(?:token|secrets?|passw(?:or)?ds?|passphrase|pwd|(?<![a-z])pass|key|(?:api|access|secret)[_-]?keys|"
    r"credentials?|auth|authorization|webhook|notify|signature|(?<![a-z])sig|connection[_-]?string|cookie)"
)
_NAME = re.compile(rf"{_WORD}$", re.IGNORECASE)
_NUMBERING = r"(?:_\d{1,2})?"  # as in `HF_TOKEN_2`
_SECRET_SECTION = re.compile(r"(?:^|[./])(?:secrets|credentials|passwords|api[_-]?keys)[./]", re.IGNORECASE)
_HARMLESS_NAME = re.compile(
    r"(?:(?<![a-z])(?:[be]os|pad|unk|cls|sep|mask|stop|start|end|special|class|per|next|image)[_-]?token|"
    r"(?:sort|metric|monitor|label|text|image|input|output|target|data|loss|state|cache|group|primary)[_-]?key|"
    r"(?:mon|tur|hot)key|(?:forward|backward|single|first|second|two|low|high)[_-]pass)$",
    re.IGNORECASE,
)
_ANY_KEY = re.compile(r"(?<!api)(?<!access)(?<!secret)(?<!private)key$", re.IGNORECASE)
_USER_IN_URL = re.compile(r"://[^\s/@]{1,500}@")
_SETTING = re.compile(r"true|false|none|null|\d{1,3}|", re.IGNORECASE)  # as in `--auth true`
# After the name come `=`, `:` or a space, or a comma in a list of arguments, as `subprocess` prints one.
_ASSIGNMENT = re.compile(
    rf"""({_WORD}){_NUMBERING}(?:\\?["'])?(?:[ \t]{{0,8}}[=:][ \t]{{0,8}}|(?<=["']), |[ \t]{{1,8}})""",
    re.IGNORECASE,
)
_VALUE = re.compile(
    r"""(?:(?:bearer|basic|token) )?"""
    r"""(?:"[^"\n]{0,4000}"|'[^'\n]{0,4000}'|(?:\[[^\[\]\n]{0,4000}\]|\{[^{}\n]{0,4000}\})\S*|\S+)""",
    re.IGNORECASE,
)
_LAST_WORD = re.compile(r"[\w.-]*$")
_AFTER_A_PREFIX = re.compile(
    r"(bearer )[\w.~+/=-]{8,}|"
    r"""((?<![\w-])-(?:u|-user)['", ]{1,4}[\w.@-]{1,100}:)[^\s'"]+|"""  # as curl takes a password
    r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----)[^-]+",
    re.IGNORECASE,
)
_URL = re.compile(r"""(?<![a-z0-9+])([a-z0-9+]{1,20})://([^\s"'<>]+)""", re.IGNORECASE)
# In any other scheme, such as `slack://` or `tgram://`, the whole address is the secret.
_PLAIN_SCHEMES = re.compile(
    r"https?|wss?|s3a?|gs|gcs|az|abfss?|wasbs?|hdfs|file|s?ftp|ssh|git(\+\w+)?|tcp|env|hf|oci|r2|memory|docker|"
    r"ray|sqlite|postgres(ql)?(\+\w+)?|mysql(\+\w+)?|rediss?|mongodb(\+\w+)?|detectron2|manifold",
    re.IGNORECASE,
)
_KNOWN_TOKEN = re.compile(r"\b(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AKIA|eyJ)[\w.-]{16,}")
_known: set[str] = set()  # secrets that this process has seen by their names, and may meet with none


def masked(text: str) -> str:
    """Return the text with `***` for each part that looks like a secret."""
    _learn_own_secrets(os.getpid())
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    text = _AFTER_A_PREFIX.sub(rf"\1\2\3{MASK}", _KNOWN_TOKEN.sub(MASK, _URL.sub(_masked_url, text)))
    parts, done = [], 0
    for match in _ASSIGNMENT.finditer(text):
        if match.start() >= done and _names_a_secret(match) and (value := _VALUE.match(text, match.end())):
            is_setting = _SETTING.fullmatch(value[0].strip("\"',;)}"))
            parts += [text[done : value.start()], value[0] if is_setting else MASK]
            done = value.end()
    return "".join([*parts, text[done:]])


def masked_value(name: str, value: _T) -> _T | str:
    """Mask the value of a hyperparameter, an option or a variable."""
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    is_number = isinstance(value, int | float) and "pass" not in name.lower()
    if not (_is_secret_name(name) or _SECRET_SECTION.search(name)):
        return masked(value) if isinstance(value, str) else value
    if _SETTING.fullmatch(text) or is_number:
        return value
    is_no_word = len(text) >= _SHORTEST_KNOWN * (1 if re.search(r"\d", text) else 2)
    if is_no_word and len(_known) < _MOST_KNOWN and not os.path.isabs(text):
        _known.add(text)
    return MASK


def masked_values(values: Mapping[str, _T]) -> dict[str, _T | str]:
    """Mask hyperparameters. It takes two passes, as one may repeat a secret that a later name gives away."""
    once = {name: masked_value(name, value) for name, value in values.items()}
    return {name: masked_value(name, value) for name, value in once.items()}


def without_credentials(name: str, value: _T) -> _T | str:
    """Mask only what is surely a credential, for a hash that tells values apart.

    `masked_value` also hides what merely may be one, such as a URL's query or the value of `DATASET_KEY`.
    """
    if _is_secret_name(name) and not _ANY_KEY.search(re.sub(r"[_\d-]", "", name[-40:])):
        return masked_value(name, value)
    return _USER_IN_URL.sub("://", value) if isinstance(value, str) else value


def masked_command(words: Sequence[str]) -> str:
    """Join a command line as a shell would take it, with its secrets masked."""
    return shlex.join(masked_words(words, masked_value))[:_LONGEST_COMMAND]


def masked_words(words: Sequence[str], mask: Callable[[str, str], str]) -> list[str]:
    """Apply `mask` to each word of a command line, with the name that the line gives it."""
    shown = []
    for previous, word in zip(["", *words], words, strict=False):
        name, equals, value = word.partition("=")
        if previous.startswith("-") and not word.startswith("--") and _is_secret_name(previous):
            shown.append(mask(previous, word))
        elif equals and _is_secret_name(name) and "://" not in name:
            shown.append(f"{name}={mask(name, value)}")
        else:
            shown.append(mask("", word))
    return shown


def _is_secret_name(name: str) -> bool:
    end = re.sub(f"{_NUMBERING}$", "", name[-40:])
    return bool(_NAME.search(end)) and not _HARMLESS_NAME.search(end)


def _names_a_secret(match: "re.Match[str]") -> bool:
    """Return whether a word is a secret's name. Before a mere space, only an option or a header is."""
    last_word = _LAST_WORD.search(match.string[max(0, match.start() - 40) : match.end(1)])
    name = last_word[0] if last_word else ""
    return _is_secret_name(name) and ("-" in name or bool(set(match[0]) & set("=:")))


def _masked_url(match: "re.Match[str]") -> str:
    scheme, rest = match.groups()
    if not _PLAIN_SCHEMES.fullmatch(scheme):
        return f"{scheme}://{MASK}"
    address, question, _ = rest.partition("?")
    host, slash, path = address.partition("/")
    host = f"{MASK}@{host.rpartition('@')[2]}" if "@" in host else host
    is_webhook = scheme.lower().startswith("http") and ("hook" in address.lower() or path.startswith("bot"))
    path = MASK if path and is_webhook else path
    return f"{scheme}://{host}{slash}{path}{question and '?' + MASK}"


@cache
def _learn_own_secrets(pid: int) -> None:
    """Remember the secrets in this process's variables and command line."""
    for name, value in os.environ.items():
        if _is_secret_name(name) and name not in ("PWD", "OLDPWD"):
            masked_value(name, value)
    for previous, word in zip(["", *sys.argv], sys.argv, strict=False):
        name, _, value = (
            (previous, "", word) if previous.startswith("-") and "=" not in previous else word.partition("=")
        )
        if _is_secret_name(name) and not value.startswith("--"):
            masked_value(name, value)

"""Checks the steps, tags, numbers and hyperparameters that a program logs, and copies them at the call.

This runs between training steps, when the CPU's caches are cold, so the common cases call very little.
"""

import math
import operator
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from vissl_tb.common.cache import Cache, size_of_tags
from vissl_tb.common.records import INT64_LIMIT, Hparam, PendingValues, Tags
from vissl_tb.common.secrets import masked_values
from vissl_tb.device.cuda import UnreadableTensor, first_line, gpu, warn_of_skipping
from vissl_tb.device.transfer import copy_to_host, start_transfer, whole_tensor

Number = float | torch.Tensor  # a tensor is on a device, and has no dimensions
_NUMPY_NUMBERS = "biuf"
_NO_MEMORY_BELOW = 1 << 16  # a view of a freed storage has a tiny address, and reading it would crash
_known_tags: Cache[tuple[Any, ...], Tags] = Cache()
_EXACT_INTEGERS = 1 << 53


class NotANumberError(TypeError, ValueError, NotImplementedError):
    """A metric is not a number.

    Lightning's loggers raise the second of these, and torch's writer the third.
    """


def read_metrics(metrics: Mapping[Any, Any]) -> tuple[Tags, Sequence[float]]:
    """Check a mapping of metrics, and return its tags and values. Nested mappings give tags like `a/b`.

    A tensor whose values cannot be had is left out, with a warning.
    """
    tags = _known_tags.get(tuple(metrics)) if type(metrics) is dict else None
    if tags is not None:  # a flat dict, with keys that have been checked before
        try:
            return tags, read_values(tags, tuple(metrics.values()))
        except (NotANumberError, UnreadableTensor):
            pass  # it may be nested this time
    flat = {}
    for tag, value in leaves(_as_mapping(metrics)):
        if tag in flat:
            raise ValueError(f"the tag {tag!r} is given twice")
        flat[tag] = value
    tags = tuple(flat)
    if tags == tuple(metrics):
        _known_tags.keep(tags, tags, size_of_tags(tags))
    try:
        return tags, read_values(tags, tuple(flat.values()))
    except UnreadableTensor:
        return _read_one_by_one(flat)


def _read_one_by_one(metrics: dict[str, Any]) -> tuple[Tags, Sequence[float]]:
    """Read each value in the plain way, and leave out those that fail."""
    readable = {}
    for tag, value in metrics.items():
        try:
            number = read_number(tag, value)
            readable[tag] = number if isinstance(number, float) else _wait_for_number(number)
        except UnreadableTensor as error:
            warn_of_skipping(tag, error)
    return tuple(readable), tuple(readable.values())


def _as_mapping(metrics: Any) -> Mapping[Any, Any]:
    if type(metrics) is not dict and not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must be a mapping from tags to numbers, not a {type(metrics).__name__}")
    return metrics


def read_values(tags: Tags, given: tuple[Any, ...]) -> Sequence[float]:
    """Convert values to floats. If some are on a GPU, the result is a `PendingValues`."""
    for value in given:
        if type(value) is not float:
            break
    else:
        return given
    values, on_host = [*given], True
    for index, value in enumerate(given):
        if type(value) is not float:
            values[index] = number = read_number(tags[index], value)
            on_host = on_host and type(number) is float
    return tuple(values) if on_host else _start_copying(values)


def leaves(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of a nested mapping, with its tag."""
    for key, value in tree.items():
        tag = prefix + read_tag(key)
        if isinstance(value, Mapping):
            yield from leaves(value, f"{tag}/")
        else:
            yield tag, value


def read_tag(key: Any) -> str:
    """Check that a key can be a tag, and return it as a plain string."""
    if isinstance(key, int | np.integer):  # as in a mapping from class to accuracy
        return str(key)
    if not isinstance(key, str):
        raise TypeError(f"a tag must be a string, not {key!r}")
    if not key:
        raise ValueError("a tag cannot be empty")
    try:
        return key.encode().decode()
    except UnicodeEncodeError:
        raise ValueError(f"the tag {key!r} is not valid Unicode") from None


def read_step(step: Any) -> int:
    """Check that a step is a whole number in range, and return it as an int."""
    if type(step) is not int:
        if isinstance(step, float) and step.is_integer():
            step = int(step)
        try:
            step = operator.index(step)
        except TypeError:
            raise TypeError(f"a step must be a whole number, not {step!r}") from None
    if not 0 <= step < INT64_LIMIT:
        raise ValueError(f"a step must be from 0 to 2**63 - 1, not {step}")
    return step  # type: ignore[no-any-return]


def read_number(name: str, value: Any) -> Number:
    """Return a value as a float, or as a tensor with no dimensions if the ring can bring it from its GPU."""
    if type(value) is torch.Tensor and value.is_cpu:
        try:
            if value.data_ptr() > _NO_MEMORY_BELOW:
                return float(value.item())
        except (RuntimeError, TypeError):
            pass  # the checks below say what is wrong
    if type(value) is float or (type(value) is int and -INT64_LIMIT < value < INT64_LIMIT):
        return float(value)
    if isinstance(value, torch.Tensor):
        if not value.dtype.is_complex:
            return _read_tensor(name, value)
    elif isinstance(value, np.ndarray | np.generic) and is_real_dtype(value.dtype):
        if value.size != 1:
            raise ValueError(f"{name!r} must have one element, but has the shape {value.shape}")
        return float(value.item())
    elif isinstance(value, Real):
        try:
            return float(value)
        except OverflowError:
            return -math.inf if value < 0 else math.inf
    kind = getattr(value, "dtype", type(value).__name__)
    raise NotANumberError(f"{name!r} must be a real number or a one-element tensor, not {kind}")


def is_real_dtype(dtype: "np.dtype[Any]") -> bool:
    """Return whether a NumPy type holds real numbers. Add-on types, such as JAX's bfloat16, count too."""
    return dtype.kind in _NUMPY_NUMBERS or bool(np.can_cast(dtype, np.float64))


def _read_tensor(name: str, value: torch.Tensor) -> Number:
    tensor = value if type(value) is torch.Tensor else whole_tensor(value)
    if tensor is None:
        raise ValueError(f"{name!r} is a DTensor that is not replicated; pass its full_tensor()")
    if tensor.numel() != 1:
        raise ValueError(f"{name!r} must have one element, but has the shape {tuple(tensor.shape)}")
    if not gpu.is_ordinary(tensor):
        return _wait_for_number(tensor)
    # Making a view of each would take three times as long as stacking them all.
    return tensor.detach().reshape(()) if tensor.ndim else tensor


def _wait_for_number(tensor: torch.Tensor) -> float:
    on_host = copy_to_host(tensor)
    try:
        return float(on_host.item())
    except Exception as error:
        raise UnreadableTensor(first_line(error)) from error


def read_amount(name: str, value: Any) -> Number | None:
    """Read a weight or a count, or return None, with a warning, for a tensor whose value cannot be had.

    One on a GPU is not checked for its sign, as that would mean a wait.
    """
    if type(value) is int and 0 <= value < INT64_LIMIT:
        return float(value)
    try:
        amount = read_number(name, value)
    except UnreadableTensor as error:
        warn_of_skipping(name, error)
        return None
    if not isinstance(amount, float):
        return amount.detach() if amount.requires_grad else amount
    if not 0 <= amount < math.inf:
        raise ValueError(f"{name} must be finite and not negative; it is {amount}")
    return amount


def read_weight(amount: Number | None) -> Sequence[float] | None:
    """Wrap an amount as a sequence of one float, which is pending if it is on a GPU. None stays None."""
    if isinstance(amount, float):
        return (amount,)
    try:
        return None if amount is None else _start_copying([amount])
    except UnreadableTensor as error:
        warn_of_skipping("weight", error)
        return None


def _start_copying(numbers: list[Any]) -> "PendingTensors":
    # One copy for each device and dtype: stacking across dtypes would round.
    groups = defaultdict(list)
    for index, number in enumerate(numbers):
        if type(number) is not float:
            groups[number.device, number.dtype].append(index)
    return PendingTensors(
        [number if type(number) is float else math.nan for number in numbers],
        [(indices, [numbers[index] for index in indices]) for indices in groups.values()],
    )


class PendingTensors(PendingValues[float]):
    """A list of floats, some of which are still being copied from a device.

    Each of the `groups` has indices into the list, and the tensors that will fill them. A group's tensors
    have one device and dtype, and no dimensions. None of them is kept, as a view would keep a large tensor
    alive.
    """

    __slots__ = ("_transfers",)

    def __init__(
        self, floats: list[float], groups: Sequence[tuple[list[int], Sequence[torch.Tensor]]]
    ) -> None:
        super().__init__(floats)
        self._transfers = [(indices, start_transfer(_stack(tensors))) for indices, tensors in groups]

    def poll(self) -> bool:
        for indices, pending in self._transfers:  # two threads may be here at once
            if (copy := pending.result()) is None:
                return False
            for index, number in zip(indices, copy.tolist(), strict=True):
                self[index] = float(number)
        self._transfers = []
        return True


def _stack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    try:
        if tensors[0].element_size() == 1 and tensors[0].is_floating_point():
            tensors = [tensor.float() for tensor in tensors]  # older versions of torch cannot stack fp8
        return torch.stack([*tensors]).detach()
    except Exception as error:  # the device is full, or has failed
        raise UnreadableTensor(first_line(error)) from error


def read_hparams(mapping: Any) -> dict[str, Hparam]:
    """Flatten a nested mapping into names like `optimizer/lr`, with values that TensorBoard can store.

    An argparse `Namespace` or a dataclass counts as the mapping of its fields.
    """
    if isinstance(mapping, Namespace | SimpleNamespace) or _is_dataclass_instance(mapping):
        mapping = _as_dict(mapping)
    if not isinstance(mapping, Mapping):
        kind = type(mapping).__name__
        raise TypeError(f"hyperparameters must be a mapping, a Namespace or a dataclass, not a {kind}")
    return masked_values(dict(_leaves(mapping, "")))


def _is_dataclass_instance(value: Any) -> bool:
    return is_dataclass(value) and not isinstance(value, type)


def _as_dict(value: Any) -> Any:
    """Turn nested namespaces and dataclasses into dicts. `dataclasses.asdict` would copy every value."""
    if _is_dataclass_instance(value):
        return {field.name: _as_dict(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Namespace | SimpleNamespace):
        return {name: _as_dict(child) for name, child in vars(value).items()}
    return value


def _leaves(tree: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Hparam]]:
    """Yield names and values. Any key is accepted, since an odd argument of a model must not end its run."""
    for key, value in tree.items():
        text = key if isinstance(key, str) else str(key)
        name = prefix + (text.encode(errors="backslashreplace").decode() or "''")
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{name}/")
        else:
            yield name, _hparam(value)


def _hparam(value: Any) -> Hparam:
    if isinstance(value, torch.Tensor):
        try:
            on_host = copy_to_host(value)
        except UnreadableTensor:
            return f"a tensor of shape {tuple(value.shape)}"
        value = on_host.item() if on_host.numel() == 1 else value
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool):
        return value
    is_long = isinstance(value, int) and abs(value) > _EXACT_INTEGERS  # a seed, say
    if isinstance(value, Real) and not is_long and math.isfinite(value):
        return float(value)
    # A default repr holds an address, which would differ in every attempt.
    if hasattr(value, "__qualname__"):
        value = value.__qualname__
    elif str(value) == object.__repr__(value):
        value = type(value).__qualname__
    return str(value).encode(errors="backslashreplace").decode()

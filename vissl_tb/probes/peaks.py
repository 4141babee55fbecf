"""Dense bf16 TFLOPS from the vendors' datasheets, which halve their figures for sparse matrices."""

import re

_PEAKS = {  # the first match counts
    r"MIG": None,  # a slice of a GPU has its name, but not its peak
    r"A100": 312.0,
    r"H[12]00\b.*\bNVL": 835.0,
    r"H100\b.*\bPCIe": 756.0,
    r"H[12]00": 989.0,
    r"GB200": 2500.0,
    r"B200": 2250.0,
    r"MI250X": 191.5,  # for each die, which is what a rank has
    r"MI300X": 1300.0,
    r"MI355X": 2500.0,
}


def peak_tflops(device_name: str) -> float | None:
    return next((peak for name, peak in _PEAKS.items() if re.search(rf"\b{name}\b", device_name)), None)

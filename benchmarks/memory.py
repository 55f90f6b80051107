"""The machine's memory in use. Forks share pages, so their own sizes do not add up."""

import threading
import time
from pathlib import Path


class MemoryWatch:
    def __init__(self) -> None:
        self._idle = self._peak = _used_gib()
        threading.Thread(target=self._sample, daemon=True).start()

    def peak_gib(self) -> float:
        """Return the peak since the last call, less what was in use at the start."""
        peak, self._peak = self._peak, _used_gib()
        return round(peak - self._idle, 1)

    def _sample(self) -> None:
        while True:
            self._peak = max(self._peak, _used_gib())
            time.sleep(0.2)


def _used_gib() -> float:
    lines = Path("/proc/meminfo").read_text().splitlines()
    kib = {line.split(":")[0]: int(line.split()[1]) for line in lines}
    return (kib["MemTotal"] - kib["MemAvailable"]) / 2**20

"""The cards as NVML sees them. Nothing here starts CUDA, so a process that uses it can still fork."""

import contextlib
import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from scalesweep.trainables.vocabulary.job import Invalid

_SAMPLE_SECONDS = 0.25
# Thermal and hardware slowdowns. Sitting at the power limit is what a busy card does, and is not among them.
_THROTTLED = 0x8 | 0x20 | 0x40 | 0x80


def count() -> int:
    """The GPUs this process may use. A card with a broken driver is an error, never a reason to use the CPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return 0
    try:
        _init()
        present = int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError as error:
        if _has_nvidia_hardware():
            raise Invalid(
                f"This machine has an NVIDIA card, but its driver does not answer ({error}). "
                "Make `nvidia-smi` work, or pass --device cpu to measure the CPU."
            ) from None
        return 0
    if visible is None or not present:
        return present
    return sum(not entry.strip().isdigit() or int(entry) < present for entry in visible.split(",") if entry.strip())


def _has_nvidia_hardware() -> bool:
    return any(
        (slot / "vendor").read_text().strip() == "0x10de" and (slot / "class").read_text().startswith("0x03")
        for slot in Path("/sys/bus/pci/devices").glob("*")
    )


@functools.cache
def _init() -> None:
    pynvml.nvmlInit()


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    """None where the card or the container does not support the query."""
    with contextlib.suppress(pynvml.NVMLError):
        _init()
        return query(*arguments)
    return None


@dataclass(frozen=True)
class _Sample:
    time: float
    utilization: float | None
    energy_j: float | None
    power_w: float | None
    throttled: bool
    processes: int


def is_occupied(used_gib: float, utilization: float) -> bool:
    """A desktop holds a little memory, and the utilization of the trial before await_kills for a second."""
    return used_gib > 2 or (used_gib > 0.25 and utilization > 10)


def _handle(card: str) -> Any:
    if card.isdigit():
        return _ask(pynvml.nvmlDeviceGetHandleByIndex, int(card))
    return _ask(pynvml.nvmlDeviceGetHandleByUUID, card)


def _kind(card: str) -> str:
    if (handle := _handle(card)) is None or (memory := _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)) is None:
        return ""
    return f"{_ask(pynvml.nvmlDeviceGetName, handle)} ({memory.total / 2**30:.0f} GiB)"


def kind() -> str:
    """Of this node's cards: the commonest."""
    return statistics.mode([_kind(str(card)) for card in range(_ask(pynvml.nvmlDeviceGetCount) or 1)])


def capability(card: str) -> tuple[int, int] | None:
    return (handle := _handle(card)) and _ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle)


def _distance(one: str, other: str) -> int:
    """0 over NVLink, and else how far up the machine's tree they meet."""
    handles = _handle(one), _handle(other)
    if None in handles:
        return 0
    if _ask(pynvml.nvmlDeviceGetP2PStatus, *handles, pynvml.NVML_P2P_CAPS_INDEX_NVLINK) == pynvml.NVML_P2P_STATUS_OK:
        return 0
    return int(_ask(pynvml.nvmlDeviceGetTopologyCommonAncestor, *handles) or 0)


def choose(
    cards: Sequence[str],
    count: int,
    distance: Callable[[str, str], int] = _distance,
    kind: Callable[[str], str] = _kind,
) -> tuple[str, ...]:
    """The same cards each time, in whatever order Ray gives them: of the commonest kind, and the closest together."""
    ordered = sorted(cards, key=lambda card: (len(card), card))
    if len(ordered) <= count:
        return tuple(ordered)
    kinds, apart = {card: kind(card) for card in ordered}, functools.cache(distance)
    usual = statistics.mode(kinds.values())

    def cost(group: tuple[str, ...]) -> tuple[int, int]:
        return sum(kinds[card] != usual for card in group), sum(
            itertools.starmap(apart, itertools.combinations(group, 2))
        )

    return min(itertools.combinations(ordered, count), key=cost)


class CardWatch:
    """Samples a trial's cards from outside its ranks."""

    def __init__(self, cards: Sequence[str]) -> None:
        self._handles = [handle for handle in map(_handle, dict.fromkeys(cards)) if handle is not None]
        self._samples: list[_Sample] = []
        # NVML lists no process of another container, but its memory and its work show before ours begins.
        memory = self._each(lambda handle: pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2))
        self._others_gib = max((each.used / 2**30 for each in memory), default=None)
        working = max((each.gpu for each in self._each(pynvml.nvmlDeviceGetUtilizationRates)), default=0)
        self._occupied = self._processes() > 0 or is_occupied(self._others_gib or 0, working)

    def _each(self, query: Callable[..., Any]) -> list[Any]:
        answers = [_ask(query, handle) for handle in self._handles]
        return [] if None in answers else answers

    def _processes(self) -> int:
        return max(map(len, self._each(pynvml.nvmlDeviceGetComputeRunningProcesses)), default=0)

    def sample(self) -> None:
        if not self._handles or (self._samples and time.monotonic() - self._samples[-1].time < _SAMPLE_SECONDS):
            return
        rates = [rate.gpu for rate in self._each(pynvml.nvmlDeviceGetUtilizationRates)]
        energy = self._each(pynvml.nvmlDeviceGetTotalEnergyConsumption)
        now = time.monotonic()
        power = [] if energy else self._each(pynvml.nvmlDeviceGetPowerUsage)
        reasons = self._each(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
        self._samples.append(
            _Sample(
                now,
                sum(rates) / len(rates) if rates else None,
                sum(energy) / 1000 if energy else None,
                sum(power) / 1000 if power else None,
                any(reason & _THROTTLED for reason in reasons),
                self._processes(),
            )
        )

    def result(self, window: tuple[float, float], ranks: int) -> tuple[dict[str, Any], list[str]]:
        if not self._handles:
            return {}, []
        inside = [sample for sample in self._samples if window[0] <= sample.time <= window[1]]
        rates = [sample.utilization for sample in inside if sample.utilization is not None]
        powers = [sample.power_w for sample in inside if sample.power_w is not None]
        energies = [(sample.time, sample.energy_j) for sample in inside if sample.energy_j is not None]
        if len(energies) > 1:
            powers = [(energies[-1][1] - energies[0][1]) / (energies[-1][0] - energies[0][0])]
        memory = self._each(pynvml.nvmlDeviceGetMemoryInfo)
        figures = {
            "card": " + ".join(sorted(set(self._each(pynvml.nvmlDeviceGetName)))) or None,
            "driver": _ask(pynvml.nvmlSystemGetDriverVersion),
            "card_memory_gib": min(card.total for card in memory) / 2**30 if memory else None,
            "gpu_utilization_percent": sum(rates) / len(rates) if rates else None,
            "other_card_gib": self._others_gib,
            "power_w": sum(powers) / len(powers) if powers else None,
        }
        # Process ids mean nothing across containers, so count instead.
        busy = self._occupied or any(sample.processes > ranks for sample in inside)
        raised = {"card_busy": busy, "throttled": any(sample.throttled for sample in inside)}
        return figures, [flag for flag, is_raised in raised.items() if is_raised]

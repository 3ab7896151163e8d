"""onnxruntime's way to share an allocator between sessions. It has no meaning here, where they always share one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .enums import OrtAllocatorType, OrtMemType


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType


class OrtArenaCfg:
    def __init__(self, *settings: int | Mapping[str, int]) -> None:
        """To limit a session's memory, give its provider `gpu_mem_limit`."""


def create_and_register_allocator(mem_info: OrtMemoryInfo, arena_cfg: OrtArenaCfg | None = None) -> None:
    """There is nothing to register."""


def create_and_register_allocator_v2(
    provider_type: str, mem_info: OrtMemoryInfo, options: Mapping[str, str], arena_cfg: OrtArenaCfg | None = None
) -> None:
    """There is nothing to register."""

"""The kernel modules that the table of test cases calls for."""

from __future__ import annotations

from gpu_ep.executor.program.building import build_program
from gpu_ep.kernels import Module
from gpu_ep.provider import GpuProvider
from partitioner import Settings, partition
from tests.cases import CASES


def modules_of_all_cases() -> list[Module]:
    programs = (build_program(partition(case.build()[0], GpuProvider(), Settings()))[0] for case in CASES.values())
    return list({module: None for program in programs for module in program.modules})

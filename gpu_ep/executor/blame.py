"""Turns a kernel's complaint about its operands into an error that names the node."""

from __future__ import annotations

from cpu_ep import errors

from .program import Operation

BLAMEABLE = (*errors.OPERAND_ERRORS, errors.InvalidArgument, errors.NotImplemented, MemoryError)


def blame(operation: Operation, error: Exception) -> errors.Error:
    if isinstance(error, MemoryError):
        return errors.Fail(f"{operation.label}: out of host memory ({error})")
    kind = errors.NotImplemented if isinstance(error, errors.NotImplemented) else errors.InvalidArgument
    return kind(f"{operation.label}: {str(error).strip()}")

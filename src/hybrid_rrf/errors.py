"""The errors that callers may want to catch by kind, and common ways to raise them."""

from importlib import import_module
from types import ModuleType


class LegError(RuntimeError):
    """A leg failed. `failures` maps the name of each failed leg to its exception."""

    def __init__(self, message: str, failures: dict[str, BaseException] | None = None) -> None:
        super().__init__(message)
        self.failures = failures or {}


class LegTimeoutError(LegError, TimeoutError):
    """Every leg that failed did so by missing the timeout."""


class FilterError(ValueError):
    """A filter is malformed, or we cannot tell which chunks a leg may return."""


class StoreError(RuntimeError):
    """An index's store could not be read or written."""


class BulkError(StoreError):
    """Part of a write to a cluster failed. `failures` gives the reason for each id."""

    def __init__(self, failures: dict[str, str]) -> None:
        reasons = "; ".join(f"{id_!r}: {reason}" for id_, reason in list(failures.items())[:20])
        super().__init__(
            f"{len(failures)} items were not written, and the others were. Send these again "
            f"(all are in the error's `failures`): {reasons}"
        )
        self.failures = failures


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or fail with the install command."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{error.name} is not installed. In your clone of hybrid-rrf, run: "
            f'pip install ".[{extra}]" (the extra hybrid-rrf[{extra}])'
        ) from None


def add_advice(error: Exception, advice: str) -> None:
    """Add to another library's error, which keeps its type for those who catch it."""
    if [type(argument) for argument in error.args] == [str]:
        error.args = (f"{error.args[0].rstrip('.')}. {advice}",)
    if advice not in str(error):
        error.add_note(advice)


def leg_failure(failures: dict[str, BaseException]) -> LegError:
    """One error that names each failed leg."""
    message = " ".join(
        f"The leg {name!r} failed: {type(error).__name__}: {str(error).rstrip('.')}."
        for name, error in failures.items()
    )
    if "same thread" in message:  # as SQLite says
        message += " For the caller's thread, make a sync call with max_concurrency=1, no timeout."
    late = all(isinstance(error, TimeoutError) for error in failures.values())
    return (LegTimeoutError if late else LegError)(message, failures)

"""How a long job tells the user what is happening."""

from typing import Any


class Observer:
    """Ignores everything. The command line's display overrides it."""

    def notify(self, message: str) -> None:
        """Something that must not pass silently."""

    def begin(self, activity: str, total: int, done: int = 0) -> None:
        """A new stretch of work."""

    def advance(self, count: int, record: dict[str, Any] | None = None) -> None:
        """`record` is an update's line of the log."""

    def profiled(self, profile: dict[str, Any]) -> None:
        """Where a few steps spent their time."""

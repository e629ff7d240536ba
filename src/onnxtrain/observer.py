"""How a long job tells the user what is happening."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any


class Observer:
    """Shows nothing. `jobs.progress` has the one that does."""

    def __init__(self) -> None:
        self.aliases: dict[str, str] = {}
        """What to call temporary files in messages."""
        self.remark = ""
        """What stands beside each update's loss."""

    def aliased(self, message: str) -> str:
        for text, alias in self.aliases.items():
            message = message.replace(text, alias)
        return message

    def notify(self, message: str) -> None:
        """Something that must not pass silently."""

    def begin(self, activity: str, total: int, done: int = 0) -> None:
        """A new stretch of work."""

    def aside(self) -> AbstractContextManager[None]:
        """For other work in the middle of a stretch."""
        return contextlib.nullcontext()

    def advance(self, count: int, record: dict[str, Any] | None = None) -> None:
        """`record` is an update's line of the log."""

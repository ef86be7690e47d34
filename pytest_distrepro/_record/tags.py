"""Keeps memory flat for a program that gives each message a tag of its own, such as the step."""

from __future__ import annotations

_MOST_USUAL = 256


class UsualTags:
    """The first few tags that a process uses. Only records with one of those are worth caching."""

    def __init__(self) -> None:
        self._tags: set[int] = set()

    def admit(self, tag: int | None) -> bool:
        """Return whether the tag is one of them. It becomes one if there is still room."""
        if not tag:
            return True
        if len(self._tags) < _MOST_USUAL:
            self._tags.add(tag)
        return tag in self._tags

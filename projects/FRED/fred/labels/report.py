"""The errors and warnings of a dataset, with their source locations."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from fred.utils.errors import InputError

_MAX_GROUPS = 20
_MAX_LOCATIONS = 3
# Errors are grouped if they differ only in quoted values, numbers and paths.
_VALUES = re.compile(r"(?<!class )'[^']*'(?=\s|$)|\S*[\d/\\]\S*")


def _format_locations(locations: Collection[str]) -> str:
    ellipsis = ", ..." if len(locations) > _MAX_LOCATIONS else ""
    return ", ".join([*locations][:_MAX_LOCATIONS]) + ellipsis


class Report:
    """Errors abort training and evaluation. Warnings list what was skipped or assumed."""

    def __init__(self) -> None:
        self.errors: list[str] = []  # each is "location: cause"
        self.warnings: dict[str, dict[str, None]] = defaultdict(dict)  # locations by message
        self.notes: list[str] = []  # remarks on how valid labels were interpreted

    def warn(self, message: str, location: object) -> None:
        self.warnings[message][str(location)] = None  # Splits that share a file report it once.

    @contextmanager
    def collect(self, location: object = None) -> Iterator[None]:
        """Record and suppress an `InputError` from the block, so that one run reports all."""
        try:
            yield
        except InputError as error:
            self.errors.append(f"{location}: {error}" if location else str(error))

    def format_summary(self) -> list[str]:
        """Format one line per warning message."""
        return [
            f"{len(locations):,} {message}: {_format_locations(locations)}"
            for message, locations in self.warnings.items()
        ]

    def format_error_summary(self) -> list[str]:
        """Format one line per error group: its first error, and the next few locations."""
        groups = defaultdict(list)
        for error in self.errors:
            groups[_VALUES.sub("", error.partition(": ")[2] or error)].append(error)
        lines = []
        for first, *others in groups.values():
            examples = _format_locations([error.partition(": ")[0] for error in others])
            lines.append(f"{first} ({len(others):,} more like it: {examples})" if others else first)
        if len(lines) > _MAX_GROUPS:
            lines[_MAX_GROUPS:] = [f"and {len(lines) - _MAX_GROUPS:,} more types of error"]
        return lines

    def format_full(self) -> str:
        """Format every error and warning on a separate line."""
        lines = [f"error: {error}" for error in self.errors]
        for message, locations in self.warnings.items():
            lines += [f"warning: {location}: {message}" for location in locations]
        return "".join(f"{line}\n" for line in lines)

    def raise_errors(self) -> None:
        if self.errors:
            raise InputError("\n".join(self.format_error_summary()))

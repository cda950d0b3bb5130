"""Errors that a user can fix. Commands print them without a traceback."""

from .redaction import redact_secrets


class InputError(ValueError):
    """A file or setting is invalid. The message names it and the cause, without URL secrets."""

    def __init__(self, message: str) -> None:
        super().__init__(redact_secrets(message))


class TrainingError(RuntimeError):
    """Training cannot continue. The message gives the cause and the last valid checkpoint."""

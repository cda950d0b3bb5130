"""`failed.txt`: the inputs that have failed in an output directory, as a list of inputs."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from fred.outputs.store import Store
from fred.utils.redaction import redact_secrets

from .input_lists import Failure

FAILED_LIST = "failed.txt"
_STATE_FILE = "failures.json"  # a command key and the fields of a `Failure` for each entry


def update_failed_list(
    store: Store,
    command_key: str,
    failures: Sequence[Failure],
    is_retried: Callable[[Failure], bool],
) -> Path | None:
    """Add a command's `failures`, and remove the earlier ones that it has retried.

    Args:
        command_key: identifies the command's inputs. Its earlier failures are all replaced.

    Returns:
        The path of the list, or None if it is empty and so was deleted.
    """
    state_path, entries = store.records_directory / _STATE_FILE, {}
    with store.acquire_lock("combined.lock"):
        if path := store.find_unchanged(FAILED_LIST):  # Deleting the list discards its entries.
            with suppress(FileNotFoundError, ValueError):
                for key, *fields in json.loads(state_path.read_bytes()):
                    if key != command_key and not is_retried(failure := Failure(*fields)):
                        entries[failure.reference] = key, failure
        for failure in failures:
            message = " ".join(redact_secrets(failure.message).split())
            entries[failure.reference] = command_key, failure._replace(message=message)
        if not entries:
            if path is not None:
                store.remove(path.name)
            return None
        with store.open_replacement(state_path) as path:
            path.write_text(json.dumps([(key, *failure) for key, failure in entries.values()]))
        lines = (f"# {failure.message}\n{failure.reference}\n" for _, failure in entries.values())
        store.write_text(FAILED_LIST, "".join(lines))
        return store.find_unchanged(FAILED_LIST)

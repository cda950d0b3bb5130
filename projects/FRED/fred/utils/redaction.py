"""Removal of URL queries and passwords from messages. Either may hold a credential."""

import logging
import re

# `pathlib` turns "://" into ":/". A password may hold "@" or "/", but host:port/a@b has none.
_USER_INFO = re.compile(r"(?<=\w)(?<!\b\w)(?<!s3)(:/{1,2})(?:[^\s/]+@|[^\s/:]+:(?!\d+/)[^\s?]*@)")
# A query ends at whitespace. Closing punctuation belongs to the message.
_VALUE = r"""\S*?(?=['")\],.:;]*(?:\s|$))"""
_QUERY = re.compile(
    # GDAL names a remote file by its base name and query, without the scheme.
    rf"\?(?=[\w%.~-]+=){_VALUE}|(?P<url>(?:\w\w:/|/vsi)[^\s?]*)\?{_VALUE}"
)
# The remainder of a query that holds an unescaped space.
_PARAMETER = re.compile(rf"&[\w%.~;-]+={_VALUE}")


def redact_secrets(text: str) -> str:
    """Return `text` without the query and the user information of any URL in it."""
    text, query_count = _QUERY.subn(r"\g<url>", text)
    return _USER_INFO.sub(r"\1", _PARAMETER.sub("", text) if query_count else text)


def redact_record(record: logging.LogRecord) -> bool:
    """Apply `redact_secrets` to a log record. Use this as a logging filter."""
    record.msg, record.args = redact_secrets(record.getMessage()), None
    return True

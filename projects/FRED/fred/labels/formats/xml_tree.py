"""An XML parser that records each element's line number."""

from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from fred.utils.errors import InputError

from .parsing import check_size

LINE_ATTRIBUTE = " line"  # A valid XML attribute name has no space, so this cannot collide.


def read_xml(path: Path) -> Element:
    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler = lambda tag, attributes: builder.start(
        tag, attributes | {LINE_ATTRIBUTE: str(parser.CurrentLineNumber)}
    )
    parser.EndElementHandler, parser.CharacterDataHandler = builder.end, builder.data
    try:
        check_size(path)
        parser.Parse(path.read_bytes().lstrip(), True)
    except expat.ExpatError as error:
        cause = expat.ErrorString(error.code)
        raise InputError(f"{path}:{error.lineno}: is not valid UTF-8 XML ({cause})") from error
    except InputError:
        raise
    except (OSError, ValueError, LookupError) as error:
        raise InputError(f"{path}: {error}") from error
    return builder.close()

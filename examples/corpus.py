"""Text to train on: the Python reference that ships with the interpreter, or a file."""

import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

ENCODING_HINT = "save it as UTF-8, or name its encoding with --encoding (utf-16, cp1252, gbk, ...)"


class TextError(ValueError):
    """The text cannot be trained on. The message is one line for the user."""


def load_text(path: str | Path | None = None, encoding: str | None = None) -> str:
    """Read `path`, in UTF-8 unless told otherwise, or else the Python language reference."""
    if path is None:
        # Topics quote each other; a repeated paragraph would leak into the validation text.
        paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
        return "\n\n".join(dict.fromkeys(paragraphs))

    encoding = encoding or "utf-8"
    try:
        text = Path(path).expanduser().read_text(encoding).lstrip("\ufeff")
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from None
    except LookupError:
        raise TextError(f"{encoding!r} is not a known text encoding") from None
    except UnicodeError as error:
        raise TextError(f"cannot read {path}: {error}; {ENCODING_HINT}") from None
    if "\x00" in text:  # which UTF-16 without a byte order mark gives, when it is read as UTF-8
        raise TextError(f"{path} is binary, or not {encoding}; {ENCODING_HINT}")
    if not text.strip():
        raise TextError(f"{path} is empty")
    return unicodedata.normalize("NFC", text)

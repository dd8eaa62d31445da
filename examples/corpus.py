"""Text to train on: the Python reference that ships with the interpreter, or a file."""

import codecs
import re
import sys
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
CONTROL_CHARACTER = re.compile("[\x00-\x08\x0e-\x1a\x1c-\x1f]")
ENCODING_HINT = "save it as UTF-8 or name its encoding with --encoding"


class TextError(ValueError):
    """The text cannot be trained on. The message is one line for the user."""


def load_text(path: str | Path | None = None, encoding: str | None = None) -> str:
    """Read `path`, or the Python language reference, the same however the file was saved."""
    if path is None:
        # Topics quote each other; a repeated paragraph would leak into the validation text.
        paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
        return "\n\n".join(dict.fromkeys(paragraphs))

    path = Path(path).expanduser()
    try:
        data = path.read_bytes()
    except OSError as error:
        reason = "it is a directory, not a text file" if path.is_dir() else error.strerror
        raise TextError(f"cannot read {path}: {reason}") from None

    text = _decode(data, encoding, path).lstrip("\ufeff").rstrip("\x1a")
    if not text.strip():
        raise TextError(f"{path} is empty")
    return unicodedata.normalize("NFC", re.sub("\r+\n|\r", "\n", text))


def _decode(data: bytes, given_encoding: str | None, path: Path) -> str:
    encoding = given_encoding or _guess_encoding(data)
    try:
        lenient = data.decode(encoding, errors="replace")
    except LookupError:
        raise TextError(f"{encoding!r} is not a known text encoding") from None
    if "\x00" in lenient or len(CONTROL_CHARACTER.findall(lenient)) > 1 + len(lenient) / 100:
        raise TextError(f"{path} looks like a binary file; if it is text, {ENCODING_HINT}")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise TextError(f"{path}, line {line}, is not valid {encoding}; {ENCODING_HINT}") from None
    if encoding == "windows-1252" and not given_encoding:
        print(
            f"Reading {path} as Windows-1252. If that is wrong, {ENCODING_HINT}.", file=sys.stderr
        )
    return text


def _guess_encoding(data: bytes) -> str:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding

    # In UTF-16 every space and line end has a zero byte, and always on the same side.
    even_zeros, odd_zeros = data[0::2].count(0), data[1::2].count(0)
    if odd_zeros > 10 * even_zeros + len(data) / 50:
        return "utf-16-le"
    if even_zeros > 10 * odd_zeros + len(data) / 50:
        return "utf-16-be"

    # Other encodings rarely form valid UTF-8 by chance, so mostly valid means damaged UTF-8.
    text = data.decode("utf-8", errors="replace")
    invalid = text.count("\ufffd")
    valid = len(text) - len(text.encode("ascii", errors="ignore")) - invalid
    return "windows-1252" if invalid > valid else "utf-8"

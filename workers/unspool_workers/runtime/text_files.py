"""Reading a text file that an operator names."""

from contextlib import suppress
from pathlib import Path

from unspool_workers.runtime.errors import SetupError


def read_text(path: Path, max_bytes: int, *, called: str = "", advice: str = "") -> str:
    """Read a UTF-8 file of up to `max_bytes`, or raise `SetupError`.

    The error calls an unreadable file `called`, if that is given. `advice` ends the error for one
    that is unreadable or too large.
    """
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        problem = f"Cannot read {called or path}: {error.strerror}."
        raise SetupError(f"{problem} {advice}".rstrip()) from None
    if len(data) > max_bytes:
        raise SetupError(f"{path} is over the limit of {max_bytes:,} bytes. {advice}".rstrip())
    if b"\0" not in data:  # UTF-16 without a byte order mark would pass for UTF-8
        with suppress(UnicodeDecodeError):
            return data.decode("utf-8-sig")
    raise SetupError(f"{path} is not UTF-8 text. Save it as that.")

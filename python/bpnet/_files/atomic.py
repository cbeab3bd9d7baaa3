"""Writing a file so that a failure leaves the earlier one intact."""

from __future__ import annotations

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from bpnet._types import File


def require_binary(file: object) -> None:
    if isinstance(file, io.TextIOBase):
        raise TypeError("the file is open in text mode: open it with 'rb' or 'wb'")


@contextmanager
def writing(target: File) -> Iterator[IO[bytes]]:
    """Yield a binary file that takes the place of `target` only once it is complete."""
    if not isinstance(target, str | os.PathLike):
        require_binary(target)
        if not hasattr(target, "write"):
            raise TypeError(f"expected a path or an open binary file, got {target!r}")
        yield target
        return
    if os.path.exists(target) and not os.path.isfile(target):  # never replace a pipe or a device
        with open(target, "wb") as file:
            yield file
        return
    path = Path(target).resolve()  # write through a link, not over it
    draft = path.with_name(f".bpnet-{os.urandom(8).hex()}")
    try:
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        if error.filename == str(draft):
            raise OSError(error.errno, error.strerror, os.fspath(target)) from None
        raise
    finally:
        draft.unlink(missing_ok=True)

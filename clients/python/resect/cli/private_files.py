"""Writes the CLI's output files, which can contain request text."""

import os
import tempfile
from pathlib import Path

from resect.errors import ResectError


def write_private_file(path: Path, data: str | bytes) -> None:
    """Replaces `path` atomically by a file of mode 0600. A pipe or a device, such as /dev/stdout, is written to.

    Writing into an existing file would keep its mode and owner, and expose `data` through its hard links.
    """
    content = data.encode() if isinstance(data, str) else data
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)
            return
        destination = path.resolve()
        with tempfile.NamedTemporaryFile(dir=destination.parent, prefix=".resect-", delete_on_close=False) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            file.close()
            Path(file.name).replace(destination)
    except OSError as error:
        raise ResectError(f"cannot write {path}: {error.strerror}", "WRITE_FAILED") from error

"""Where a command writes a result: a file, what a link points to, a pipe, or the standard output."""

import contextlib
import json
import os
import stat
import sys
import uuid
from pathlib import Path
from typing import Any

from ..options import UsageError


class Output:
    """Created before anything runs, since it rejects a path that cannot be written.

    A file is replaced atomically, for the sake of readers, other writers and crashes. A stream cannot be,
    so callers write to it once.
    """

    def __init__(self, flag: str, name: str) -> None:
        self.name, self.is_stdout, self.is_stream = name, name == "-", name == "-"
        self._target = Path(os.path.realpath(name))
        try:
            if not self.is_stdout:
                self._check_path()
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise UsageError(
                f"{flag} must name a file in a directory that can be written, got {name!r}: {reason}"
            ) from None

    def _check_path(self) -> None:
        if not os.path.basename(self.name):
            raise ValueError("it has no file name")
        try:
            status = os.stat(self.name)
        except FileNotFoundError:
            temporary_path = self._make_temporary_path()
            temporary_path.touch()
            temporary_path.unlink()
            return
        self.is_stdout = os.path.samestat(status, os.fstat(1))
        if not self.is_stdout and (stat.S_ISDIR(status.st_mode) or stat.S_ISSOCK(status.st_mode)):
            raise ValueError("it is not a file")
        if not self.is_stdout and not os.access(self.name, os.W_OK):
            raise ValueError("it is read-only")
        is_descriptor = self.is_stdout or os.path.dirname(self.name) in ("/dev/fd", "/proc/self/fd")
        is_replaceable = stat.S_ISREG(status.st_mode) and os.access(self._target.parent, os.W_OK)
        self.is_stream = is_descriptor or not is_replaceable

    def write(self, content: bytes) -> None:
        if self.is_stdout:
            sys.stdout.flush()
            sys.stdout.buffer.write(content)
            sys.stdout.buffer.flush()
        elif self.is_stream:
            Path(self.name).write_bytes(content)
        else:
            temporary_path = self._make_temporary_path()
            try:
                temporary_path.write_bytes(content)
                with contextlib.suppress(FileNotFoundError):
                    temporary_path.chmod(self._target.stat().st_mode)
                temporary_path.replace(self._target)
            finally:
                temporary_path.unlink(missing_ok=True)

    def write_json(self, value: Any) -> None:
        self.write(f"{json.dumps(value, indent=1)}\n".encode())

    def is_same_file(self, other: "Output") -> bool:
        return self._target == other._target or (self.is_stdout and other.is_stdout)

    def overwrites(self, path: Path) -> bool:
        """Whether `path` is an existing regular file, and the one that `write` changes."""
        if self.is_stdout or not (os.path.isfile(path) and os.path.isfile(self.name)):
            return False
        return path.samefile(self.name)

    def _make_temporary_path(self) -> Path:
        return self._target.with_name(f".sublayers-{uuid.uuid4().hex}")


def redirect_messages(*outputs: Output | None) -> contextlib.AbstractContextManager[Any]:
    """Print to the standard error, if one of the outputs is the standard output."""
    is_stdout_used = any(output and output.is_stdout for output in outputs)
    return contextlib.redirect_stdout(sys.stderr) if is_stdout_used else contextlib.nullcontext()

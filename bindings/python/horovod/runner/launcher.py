"""Runs horovodrun as a child process, and converts Python arguments to its options."""

from __future__ import annotations

import codecs
import os
import selectors
import subprocess
import sys
import threading
import warnings
from dataclasses import dataclass, field
from typing import Any, Mapping, Sequence

from horovod.runner.launch import find_horovodrun

_BAD_USAGE = 2
_KEPT_CHARACTERS = 4096


def format_options(values: Mapping[str, object]) -> list[str]:
    """Return command-line arguments for the options whose values are not None."""
    return [f"{name}={value}" for name, value in values.items() if value is not None]


def format_cooldown(pair: Any) -> list[str]:
    """Return the arguments for a `cooldown_range`, which may be None."""
    if pair is None:
        return []
    try:
        least, most = pair
        return ["--blacklist-cooldown-range", f"{least:d}", f"{most:d}"]
    except (TypeError, ValueError):
        raise ValueError(f"cooldown_range must be two integers, not {pair!r}") from None


def format_interfaces(names: Any) -> list[str]:
    """Return the arguments for a list of network interfaces, which may be None."""
    if names is not None and not isinstance(names, str):
        names = ",".join(names)
    return format_options({"--network-interfaces": names or None})


@dataclass
class Launcher:
    """One run of horovodrun. A field that is None is inherited. The streams need not be files."""

    options: Sequence[str]
    environment: Mapping[str, str] | None = None
    directory: str | None = None
    stdout: Any = None
    stderr: Any = None
    _process: subprocess.Popen[bytes] | None = field(default=None, init=False)
    _is_stopped: bool = field(default=False, init=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    @property
    def is_elastic(self) -> bool:
        """Whether workers may come and go."""
        marks = ("--min-np=", "--host-discovery-script=")
        return any(option.startswith(marks) for option in self.options)

    @property
    def has_ended(self) -> bool:
        """Whether `run` has seen the job's end."""
        return self._process is not None and self._process.returncode is not None

    def ask_addresses(self) -> str:
        """Return this machine's addresses that the ranks may reach, as horovodrun chooses them.

        Raises:
            ValueError: It objects to an option.
        """
        with self._start(["--print-address"], {}) as process:
            output, errors = (each.decode(errors="replace") for each in process.communicate())
        if process.returncode == 0:
            return output.strip()
        lines = [line for line in errors.splitlines() if not line.endswith("--help")]
        raise (ValueError if process.returncode == _BAD_USAGE else RuntimeError)("\n".join(lines))

    def run(self, command: Sequence[str], variables: Mapping[str, str]) -> tuple[int, str]:
        """Run the job and relay its output. Return the exit status, and the end of stderr."""
        with self._start(["--", *command], variables) as process:
            try:
                with self._lock:
                    self._process = process
                    if self._is_stopped:
                        process.terminate()
                last_errors = self._relay_output(process)
            except BaseException:
                process.terminate()
                try:
                    process.communicate()
                finally:
                    process.kill()  # After a second Ctrl-C.
                raise
        return process.returncode, last_errors

    def stop(self) -> None:
        """End the job from another thread, even if it has not started yet."""
        with self._lock:
            self._is_stopped = True
            if self._process is not None:
                self._process.terminate()

    def _start(self, words: list[str], variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
        # In its own session it gets a Ctrl-C only once, from us. But PBS counts and ends only the
        # processes of its batch job's session.
        return subprocess.Popen(
            [find_horovodrun(), *self.options, *words],
            env={**(os.environ if self.environment is None else self.environment), **variables},
            cwd=self.directory,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=os.environ.get("PBS_ENVIRONMENT") != "PBS_BATCH",
        )

    def _relay_output(self, process: subprocess.Popen[bytes]) -> str:
        last_errors = ""
        with selectors.DefaultSelector() as selector:
            for name in ("stdout", "stderr"):
                decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
                selector.register(getattr(process, name), selectors.EVENT_READ, (name, decoder))
            while selector.get_map():
                for key, _ in selector.select():
                    name, decoder = key.data
                    data = os.read(key.fd, 1 << 16)
                    if not data:
                        selector.unregister(key.fileobj)
                    text = decoder.decode(data, final=not data)
                    chosen = getattr(self, name)
                    _show(getattr(sys, name) if chosen is None else chosen, text)
                    if name == "stderr":
                        last_errors = (last_errors + text)[-_KEPT_CHARACTERS:]
        return last_errors


def _show(stream: Any, text: str) -> None:
    if stream is None or not text:
        return
    try:
        stream.write(text)
    except UnicodeEncodeError:
        stream.write(text.encode("ascii", "backslashreplace").decode())
    stream.flush()


def renamed(old_name: str, old_value: Any, name: str, value: Any) -> Any:
    """Return the value of an argument that Horovod renamed, and warn if the old name was used."""
    if old_value is None:
        return value
    warnings.warn(f"{old_name} is now called {name}", DeprecationWarning, stacklevel=3)
    return old_value

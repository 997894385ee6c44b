"""Writes the logs as the check goes, into a few files that are small enough to send to somebody."""

import collections
import contextlib
import threading

JOB_FILES = 4
FILE_BYTES = 15 << 20
SECTION_BYTES = 8 << 20
TAIL_LINES = 200
TAIL_LINE_BYTES = 1000


class Logs:
    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.summary, self.machine = folder / "summary.txt", folder / "machine.txt"
        self._job_files = [folder / f"jobs-{number + 1}.log" for number in range(JOB_FILES)]
        for path in (self.summary, self.machine, *self._job_files):
            path.unlink(missing_ok=True)
        self._lock = threading.Lock()
        self._file_bytes = self._section_bytes = 0
        self._tail = collections.deque(maxlen=TAIL_LINES)

    def say(self, text):
        """Prints a line of the summary."""
        append(self.summary, f"{text}\n".encode())
        print(text, flush=True)

    def describe_machine(self, title, text):
        append(self.machine, f"==== {title}\n{text}\n".encode(errors="replace"))

    @contextlib.contextmanager
    def section(self, title):
        """Of a section that floods the log, only the beginning and the end are kept."""
        self._section_bytes = 0
        self.write(f"==== {title}")
        try:
            yield
        finally:
            with self._lock:
                if self._tail:
                    self._store(b"[The output is too long. Its last lines follow.]\n")
                    self._store(b"\n".join([*self._tail, b""]))
                    self._tail.clear()

    def write(self, line):
        data = line.encode(errors="replace")
        with self._lock:
            self._section_bytes += len(data) + 1
            if self._section_bytes <= SECTION_BYTES:
                self._store(data + b"\n")
            else:
                self._tail.append(data[:TAIL_LINE_BYTES])

    def _store(self, data):
        if self._file_bytes + len(data) > FILE_BYTES:
            self._job_files, self._file_bytes = self._job_files[1:], 0
        if self._job_files:
            append(self._job_files[0], data)
            self._file_bytes += len(data)


def append(path, data):
    with path.open("ab") as file:
        file.write(data)

"""Passes the script's stderr on, without the thousands of lines that one failed assert prints."""

import codecs
import contextlib
import os
import select
import subprocess
import termios
import time
import tty

from ipycudaguard.diagnose.device_log import DeviceLog

_TAIL = 1 << 16
_DRAIN_SECONDS = 1.0


class Relay:
    """The script writes to `inlet`, which is a terminal if our own stderr is one."""

    def __init__(self) -> None:
        self.log, self.tail = DeviceLog(), ""
        self._is_terminal = os.isatty(2)
        self._outlet, self.inlet = os.openpty() if self._is_terminal else os.pipe()
        self._open = True
        if self._is_terminal:
            tty.setraw(self.inlet)  # The real terminal does the translating.
            self._copy_size()
        # Where both streams go to one place they take one way there, which keeps them in order.
        self.takes_stdout = os.path.sameopenfile(1, 2)
        self._decode = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode

    @property
    def is_open(self) -> bool:
        return self._open

    def pump(self, seconds: float) -> bool:
        """Wait for output at most that long. Returns whether there was any."""
        if not (self._open and select.select([self._outlet], [], [], seconds)[0]):
            return False
        if self._is_terminal:
            self._copy_size()
        try:
            data = os.read(self._outlet, _TAIL)
        except OSError:  # This is how a terminal says that its last writer has gone.
            data = b""
        text = self._decode(data, not data)
        self.tail = (self.tail + text)[-_TAIL:]
        self.write(self.log.feed(text, "stderr"))
        if not data:
            self._close()
        return bool(data)

    def drain(self) -> None:
        """Pass on what has been written so far."""
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self.pump(0) and time.monotonic() < deadline:
            pass

    def finish(self) -> None:
        self.drain()
        self.write(self.log.close())
        if self._open:  # A process that the script has left running must still be able to write.
            subprocess.Popen(["cat"], stdin=self._outlet, stdout=2, stderr=subprocess.DEVNULL)
            self._close()

    def write(self, text: str) -> None:
        rest = text.encode("utf-8", "surrogateescape")
        while rest:
            try:
                rest = rest[os.write(2, rest) :]
            except BlockingIOError:
                select.select([], [2], [])
            except OSError:  # The reader has gone, and the script is to find that out as ever.
                return self._close()

    def _close(self) -> None:
        if self._open:
            self._open = False
            os.close(self._outlet)

    def _copy_size(self) -> None:
        with contextlib.suppress(termios.error):
            termios.tcsetwinsize(self._outlet, termios.tcgetwinsize(2))

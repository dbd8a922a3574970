"""Messages over a pair of pipes. Each is a line of JSON, and then the bytes that it announces.

They are no pickles, so that a server cannot run code on its client.
"""

import json
import threading
from contextlib import suppress
from typing import IO, Any, NamedTuple

# A server's first line, before its release. It must stay so, for one release to know another.
GREETING = b"devsel serves as release "


class Frame(NamedTuple):
    kind: str
    fields: dict[str, Any]
    body: bytes


class Frames:
    """Any thread may send, and one receives."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader, self._writer = reader, writer
        self._sending = threading.Lock()

    def send(self, kind: str, body: bytes = b"", /, **fields: object) -> None:
        """It never fails. If the other end has gone, `receive` says so."""
        head = json.dumps([kind, fields, len(body)]).encode()
        with self._sending, suppress(OSError, ValueError):
            self._writer.write(head + b"\n" + body)
            self._writer.flush()

    def pass_on(self, frame: Frame) -> None:
        self.send(frame.kind, frame.body, **frame.fields)

    def receive(self) -> Frame | None:
        """None once the other end has gone."""
        try:
            kind, fields, size = json.loads(self._reader.readline())
            return Frame(kind, fields, self._reader.read(size))
        except (OSError, ValueError):
            return None

    def stop_sending(self) -> None:
        with self._sending, suppress(OSError):
            self._writer.close()

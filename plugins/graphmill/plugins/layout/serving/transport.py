"""Messages between the processes of one sharded model, over TCP.

A connection begins with a digest of the secret. Each message is then the length of its JSON, that
JSON, and the raw bytes of its numeric arrays. Nothing is unpickled.

The thread that computes also sends and receives, without copying the arrays. A messaging library
would use threads of its own, and each exchange would then wait for a thread switch.
"""

import hashlib
import hmac
import json
import os
import selectors
import socket
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Self

import numpy as np

Address = tuple[str, int]
_POLL_S = 0.005
_LENGTH_BYTES = 8
_BUFFERS_A_CALL = 512  # the kernel takes at most 1,024


@dataclass
class _Outbox:
    connection: socket.socket
    unsent: deque[memoryview]


@dataclass
class _Inbox:
    connection: socket.socket
    buffers: Iterator[memoryview]
    """Where the connection's bytes go, one buffer after another."""
    unfilled: memoryview


class Mailbox:
    """Receives on one TCP port, from senders that know the secret. Use it from one thread.

    Sending never blocks, so two ranks that both send do not wait for each other. What does not fit
    the kernel's buffer goes out while the mailbox receives. A message to a peer that is gone is
    dropped: whoever started that peer reports its loss.
    """

    def __init__(self, host: str, secret: str) -> None:
        self._greeting = hashlib.sha256(secret.encode()).digest()
        try:
            self._listener = socket.create_server((host, 0), family=_family(host))
        except OSError as error:
            raise OSError(f"cannot listen for ranks at {host}: {error}") from None
        self._listener.setblocking(False)
        self.address: Address = (host, self._listener.getsockname()[1])
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)
        self._outboxes: dict[Address, _Outbox] = {}
        self._arrived: deque[Any] = deque()

    @property
    def is_sending(self) -> bool:
        """Whether some message has not left yet."""
        return any(outbox.unsent for outbox in self._outboxes.values())

    def send(self, address: Address, message: Any) -> None:
        """Queue a message for another mailbox. Its arrays are sent in place: leave them as is."""
        if address not in self._outboxes:
            connection = socket.socket(_family(address[0]))
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.connect_ex(address)  # a failure shows in the first write
            self._outboxes[address] = _Outbox(connection, deque([memoryview(self._greeting)]))
        buffers: list[memoryview] = []
        text = json.dumps(_encode(message, buffers)).encode()
        head = memoryview(len(text).to_bytes(_LENGTH_BYTES) + text)
        self._outboxes[address].unsent += [head, *buffers]
        self._write(address)

    def receive(self, timeout_s: float | None = None) -> Any:
        """The next message. None if the time is up first, or if the last unsent one has left."""
        deadline, was_sending = time.monotonic() + (timeout_s or 0), self.is_sending
        while not self._arrived and self.is_sending == was_sending:
            left_s = None if timeout_s is None else max(deadline - time.monotonic(), 0)
            for key, _ in self._selector.select(left_s):
                key.data()
            if left_s == 0:
                break
        return self._arrived.popleft() if self._arrived else None

    def await_peer(self) -> Any:
        """Like `receive`, for a message that is due any moment.

        It polls before it sleeps, since Linux tends to wake a process on the sender's core, where
        two ranks would then take turns.
        """
        sleep_from, was_sending = time.perf_counter() + _POLL_S, self.is_sending
        while time.perf_counter() < sleep_from:
            if (message := self.receive(0)) is not None or self.is_sending != was_sending:
                return message
            os.sched_yield()
        return self.receive()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        watched: list[Any] = [key.fileobj for key in self._selector.get_map().values()]
        self._selector.close()
        for connection in (*watched, *(outbox.connection for outbox in self._outboxes.values())):
            connection.close()

    def _write(self, address: Address) -> None:
        connection, unsent = self._outboxes[address].connection, self._outboxes[address].unsent
        if connection.fileno() in self._selector.get_map():
            self._selector.unregister(connection)
        try:
            while unsent:
                sent = connection.sendmsg(islice(unsent, _BUFFERS_A_CALL))
                while unsent and sent >= len(unsent[0]):
                    sent -= len(unsent.popleft())
                if sent:
                    unsent[0] = unsent[0][sent:]
        except BlockingIOError:
            resume = partial(self._write, address)
            self._selector.register(connection, selectors.EVENT_WRITE, resume)
        except OSError:
            self._outboxes.pop(address).connection.close()

    def _accept(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            connection, buffers = self._listener.accept()[0], self._incoming()
            connection.setblocking(False)
            read = partial(self._read, _Inbox(connection, buffers, next(buffers)))
            self._selector.register(connection, selectors.EVENT_READ, read)

    def _read(self, inbox: _Inbox) -> None:
        try:
            while count := inbox.connection.recv_into(inbox.unfilled):
                inbox.unfilled = inbox.unfilled[count:] or next(inbox.buffers)
        except BlockingIOError:
            return
        except OSError:
            pass
        self._selector.unregister(inbox.connection)
        inbox.connection.close()

    def _incoming(self) -> Iterator[memoryview]:
        """Yield the buffers that one connection fills, and file each message once it is whole."""
        yield memoryview(greeting := bytearray(len(self._greeting)))
        if not hmac.compare_digest(greeting, self._greeting):
            raise ConnectionRefusedError
        while True:
            yield memoryview(length := bytearray(_LENGTH_BYTES))
            yield memoryview(text := bytearray(int.from_bytes(length)))
            buffers: list[memoryview] = []
            message = _decode(json.loads(text), buffers)
            yield from filter(len, buffers)
            self._arrived.append(message)


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _encode(value: Any, buffers: list[memoryview]) -> Any:
    """Turn what onnxruntime takes and gives into JSON, and append numeric data to `buffers`."""
    match value:
        case np.ndarray() if value.dtype.kind in "biufc":
            buffers.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            return {"dtype": value.dtype.str, "shape": value.shape}
        case np.ndarray():
            return {"strings": [*map(str, value.flat)], "shape": value.shape}
        case dict():
            return {"items": [[key, _encode(item, buffers)] for key, item in value.items()]}
        case list() | tuple():
            return [_encode(item, buffers) for item in value]
    return value


def _decode(value: Any, buffers: list[memoryview]) -> Any:
    """Undo `_encode`. The numeric arrays are still to be filled, through `buffers`."""
    match value:
        case {"dtype": dtype, "shape": shape}:
            array = np.empty(shape, dtype)
            buffers.append(array.reshape(-1).view(np.uint8).data)
            return array
        case {"strings": strings, "shape": shape}:
            return np.array(strings, object).reshape(shape)
        case {"items": items}:
            return {key: _decode(item, buffers) for key, item in items}
        case list():
            return [_decode(item, buffers) for item in value]
    return value

"""Messages between the processes of one sharded model, over ZeroMQ.

A message is JSON, followed by the raw bytes of its numeric arrays. Nothing is unpickled.
"""

import json
import os
import time
from typing import Any, Self

import numpy as np
import zmq
from zmq.auth.thread import ThreadAuthenticator

_USER = "graphmill"
_POLL_S = 0.005
_COPIED_BELOW_BYTES = 2 << 20  # a copy this small costs less than tracking the original


class Mailbox:
    """Receives on one TCP port, from senders that know the secret. Use it from one thread."""

    def __init__(self, host: str, secret: str) -> None:
        self._secret = secret
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        # Without limits on the queues, two ranks that both send never wait for each other.
        for option in (zmq.SNDHWM, zmq.RCVHWM, zmq.LINGER):
            self._context.setsockopt(option, 0)
        self._context.setsockopt(zmq.IPV6, ":" in host)
        self._guard = ThreadAuthenticator(self._context)
        self._guard.configure_plain(passwords={_USER: secret})
        self._guard.start()
        self._inbox = self._context.socket(zmq.PULL)
        self._inbox.plain_server = True
        try:
            self._inbox.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
        except zmq.ZMQError as error:
            self.__exit__()
            raise OSError(f"cannot listen for ranks at {host}: {error}") from None
        self.address = self._inbox.getsockopt_string(zmq.LAST_ENDPOINT)
        self._outboxes: dict[str, zmq.Socket[bytes]] = {}

    def send(self, address: str, message: Any) -> None:
        """Queue a message for another mailbox. Its arrays are sent in place: leave them as is."""
        if address not in self._outboxes:
            outbox = self._outboxes[address] = self._context.socket(zmq.PUSH)
            outbox.plain_username, outbox.plain_password = _USER.encode(), self._secret.encode()
            outbox.copy_threshold = _COPIED_BELOW_BYTES
            outbox.connect(address)
        buffers: list[Any] = []
        header = json.dumps(_encode(message, buffers)).encode()
        self._outboxes[address].send_multipart([header, *buffers], copy=False)

    def receive(self, timeout_s: float | None = None) -> Any:
        """The next message, or None if none comes in time."""
        if timeout_s is not None and not self._inbox.poll(round(1000 * timeout_s)):
            return None
        header, *buffers = self._inbox.recv_multipart(copy=False)
        return _decode(json.loads(header.bytes), buffers)

    def await_peer(self) -> Any:
        """The next message, which is due any moment.

        It polls before it sleeps, since Linux tends to wake a process on the sender's core, where
        two ranks would then take turns.
        """
        sleep_from = time.perf_counter() + _POLL_S
        while not self._inbox.getsockopt(zmq.EVENTS) and time.perf_counter() < sleep_from:
            os.sched_yield()
        return self.receive()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._guard.stop()
        self._context.destroy()


def _encode(value: Any, buffers: list[Any]) -> Any:
    """Turn what onnxruntime takes and gives into JSON, and append numeric data to `buffers`."""
    match value:
        case np.ndarray() if value.dtype.kind in "biufc":
            buffers.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
            return {"buffer": len(buffers) - 1, "dtype": value.dtype.str, "shape": value.shape}
        case np.ndarray():
            return {"strings": [*map(str, value.flat)], "shape": value.shape}
        case dict():
            return {"items": [[key, _encode(item, buffers)] for key, item in value.items()]}
        case list() | tuple():
            return [_encode(item, buffers) for item in value]
    return value


def _decode(value: Any, buffers: list[Any]) -> Any:
    match value:
        case {"buffer": index, "dtype": dtype, "shape": shape}:
            array = np.frombuffer(buffers[index], dtype).reshape(shape)
            return array if array.flags.aligned else array.copy()
        case {"strings": strings, "shape": shape}:
            return np.array(strings, object).reshape(shape)
        case {"items": items}:
            return {key: _decode(item, buffers) for key, item in items}
        case list():
            return [_decode(item, buffers) for item in value]
    return value

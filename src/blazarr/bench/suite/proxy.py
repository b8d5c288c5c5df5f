"""A loopback proxy that delays each request, to make a nearby server behave like a distant one.

It relays bytes untouched, so signatures stay valid. A request is whatever a client starts to send on a new
connection, or after the server has answered.
"""

from __future__ import annotations

import contextlib
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator


@contextlib.contextmanager
def delayed(host: str, port: int, seconds: float) -> Iterator[int]:
    """Run the proxy in a process of its own, and give its port."""
    command = [sys.executable, "-P", __file__, host, str(port), str(seconds)]
    # A session of its own keeps Ctrl-C from it.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as process:
        assert process.stdout
        yield int(process.stdout.readline())


def _relay(
    source: socket.socket, sink: socket.socket, answered: threading.Event, delay: float | None
) -> None:
    buffer = memoryview(bytearray(1 << 18))
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(OSError):
        while count := source.recv_into(buffer):
            if delay is None:
                answered.set()
            elif answered.is_set():
                answered.clear()
                time.sleep(delay)
            sink.sendall(buffer[:count])
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _connect(client: socket.socket, address: tuple[str, int], delay: float) -> None:
    with client, contextlib.suppress(OSError), socket.create_connection(address) as server:
        answered = threading.Event()
        answered.set()
        replies = threading.Thread(target=_relay, args=(server, client, answered, None), daemon=True)
        replies.start()
        _relay(client, server, answered, delay)
        replies.join()


def _accept(listener: socket.socket, address: tuple[str, int], delay: float) -> None:
    while True:
        threading.Thread(target=_connect, args=(listener.accept()[0], address, delay), daemon=True).start()


def _main(host: str, port: str, seconds: str) -> None:
    listener = socket.create_server(("127.0.0.1", 0), backlog=512)
    threading.Thread(target=_accept, args=(listener, (host, int(port)), float(seconds)), daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    sys.stdin.read()  # until the parent closes it, or dies


if __name__ == "__main__":
    _main(*sys.argv[1:])

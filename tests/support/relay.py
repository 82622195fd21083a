"""A relay on loopback that counts the bytes and the RPCs that pass between a client and a server."""

import contextlib
import select
import socket
import threading

# HTTP/2 frames: one of headers opens each RPC.
PREFACE_BYTES, FRAME_HEADER_BYTES, HEADERS = 24, 9, 1


class Traffic:
    """What has gone through a relay: the size of it all, and what each client connection has sent."""

    def __init__(self):
        self.nbytes = 0
        self.sent = []

    def rpcs(self):
        count = 0
        for stream in self.sent:
            at = PREFACE_BYTES
            while at + FRAME_HEADER_BYTES <= len(stream):
                count += stream[at + 3] == HEADERS
                at += FRAME_HEADER_BYTES + int.from_bytes(stream[at : at + 3])
        return count

    def carry(self, near, address):
        self.sent.append(sent := bytearray())
        with near, socket.create_connection(tuple(address.split(":"))) as far, contextlib.suppress(OSError):
            while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 20):
                self.nbytes += len(data)
                sent += data if source is near else b""
                (far if source is near else near).sendall(data)


@contextlib.contextmanager
def relay(address):
    """Yields the relay's own address, and its `Traffic`."""

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=traffic.carry, args=(listener.accept()[0], address), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        traffic = Traffic()
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", traffic

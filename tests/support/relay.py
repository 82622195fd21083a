"""A relay on loopback that counts the bytes and the messages that pass between a client and a server, or slows them."""

import contextlib
import queue
import select
import socket
import threading
import time

# HTTP/2 frames: a short message is one frame of data.
PREFACE_BYTES, FRAME_HEADER_BYTES, DATA = 24, 9, 0


class Traffic:
    """What has gone through a relay: the size of it all, and what each client connection has sent."""

    def __init__(self):
        self.nbytes = 0
        self.sent = []

    def messages(self):
        count = 0
        for stream in self.sent:
            at = PREFACE_BYTES
            while at + FRAME_HEADER_BYTES <= len(stream):
                length = int.from_bytes(stream[at : at + 3])
                count += stream[at + 3] == DATA and length > 0
                at += FRAME_HEADER_BYTES + length
        return count

    def carry(self, near, address):
        self.sent.append(sent := bytearray())
        with near, socket.create_connection(tuple(address.split(":"))) as far, contextlib.suppress(OSError):
            while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 20):
                self.nbytes += len(data)
                sent += data if source is near else b""
                (far if source is near else near).sendall(data)


class SlowLink:
    """So many bytes a second each way on each connection, behind a buffer that never fills."""

    def __init__(self, rate):
        self._rate = rate

    def carry(self, near, address):
        far = socket.create_connection(tuple(address.split(":")))
        for source, sink in (near, far), (far, near):
            buffer = queue.SimpleQueue()
            threading.Thread(target=self._take, args=(source, buffer), daemon=True).start()
            threading.Thread(target=self._give, args=(buffer, sink), daemon=True).start()

    def _take(self, source, buffer):
        with contextlib.suppress(OSError):
            while data := source.recv(4096):
                buffer.put(data)
        buffer.put(None)

    def _give(self, buffer, sink):
        with sink, contextlib.suppress(OSError):
            for data in iter(buffer.get, None):
                time.sleep(len(data) / self._rate)
                sink.sendall(data)


@contextlib.contextmanager
def relay(address, carrier=None):
    """Yields the relay's own address, and its carrier, which is a `Traffic` unless given."""

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=carrier.carry, args=(listener.accept()[0], address), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        carrier = carrier or Traffic()
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", carrier

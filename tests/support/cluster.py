"""What tests of several replicas need: addresses, a name server, certificates and checked load."""

import collections
import contextlib
import random
import socketserver
import threading

import numpy as np

from tests.support.inverses import is_inverse_grad, lopsided
from tests.support.servers import wait_until


def loopback_hosts(count):
    """Addresses of this host that nothing else is using, so that several servers can have the same port."""
    network = f"127.{random.SystemRandom().randrange(1, 255)}.{random.SystemRandom().randrange(255)}"
    return [f"{network}.{index + 2}" for index in range(count)]


@contextlib.contextmanager
def name_server(hosts):
    """Yields the address of a DNS server that gives, for any name, whatever the list `hosts` then holds."""
    import dnslib  # only here, since a GPU host collects the tests beside these without it

    class Answer(socketserver.BaseRequestHandler):
        def handle(self):
            reply = dnslib.DNSRecord.parse(self.request[0]).reply()
            if reply.q.qtype == dnslib.QTYPE.A:
                reply.add_answer(*[dnslib.RR(reply.q.qname, rdata=dnslib.A(host), ttl=1) for host in hosts])
            self.request[1].sendto(reply.pack(), self.client_address)

    with socketserver.UDPServer(("127.0.0.1", 0), Answer) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def issue(authority, name):
    """A certificate and its key, as PEM."""
    issued = authority.issue_cert(name)
    return issued.cert_chain_pems[0].bytes(), issued.private_key_pem.bytes()


class Load:
    """Calls by every route for the length of a `with` block. Each has an answer of its own, and none may fail."""

    SIZES = (2, 150, 520)  # packed, alone and chunked

    def __init__(self, client):
        self._client = client
        self._done = collections.Counter()
        self._errors = []
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._call, args=(n, form)) for n in self.SIZES for form in (1, 3)]

    def goes_on(self, seconds=60):
        """Waits until every thread has had a few more results."""
        before = self._done.copy()
        wait_until(lambda: self._errors or sum(n >= 3 for n in (self._done - before).values()) == 6, seconds)
        assert not self._errors, self._errors

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()
        assert not self._errors, self._errors

    def _call(self, n, at_once):
        method, rng = self._client.inverse_grad, np.random.default_rng([n, at_once])
        try:
            while not self._stop.wait(0.02):
                pairs = [(lopsided(n), rng.integers(-999, 999, (n, n)).astype(float)) for _ in range(at_once)]
                futures = [method.future(*pair) for pair in pairs[1:]]
                for dx, pair in zip([method(*pairs[0]), *[each.result() for each in futures]], pairs, strict=True):
                    assert is_inverse_grad(dx, *pair)
                self._done[n, at_once] += 1
        except Exception as error:
            self._errors.append(error)

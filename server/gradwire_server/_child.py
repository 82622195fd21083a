"""The main program of an embedded server. It reports once on its standard output, and closes it."""

import os
import sys
import threading
import time

from gradwire_server.cli import StartError, exit_at_once, run
from gradwire_server.config import parse_config


def _end_with(parent: int) -> None:
    # A pipe would not do: processes that the parent forks would hold it open.
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


def _main(device: str, parent: str) -> int:
    threading.Thread(target=_end_with, args=(int(parent),), daemon=True).start()
    pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not pass for the report

    def report(text: str) -> None:
        with pipe:
            pipe.write(text)

    # These are for a server that others reach. This one is its parent's, which is given only an address.
    for name in ("TOKEN_FILE", "TLS_CERT", "TLS_KEY", "TLS_CLIENT_CA", "HEALTH_LISTEN", "METRICS_LISTEN"):
        os.environ.pop(f"GRADWIRE_{name}", None)
    os.environ.setdefault("GRADWIRE_LOG_LEVEL", "warning")
    try:
        return run(parse_config(["--listen", "127.0.0.1:0", "--device", device]), lambda at: report(f"ready {at}"))
    except StartError as error:
        report(f"failed {error}")
        return 1


if __name__ == "__main__":
    exit_at_once(_main(*sys.argv[1:]))

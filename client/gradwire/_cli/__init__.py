"""The `gradwire` command."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Mapping, Sequence

from gradwire._cli.load.command import run as run_load
from gradwire._cli.load.options import add_options as add_load_options
from gradwire._client import Client
from gradwire._transport.settings import TLS
from gradwire_proto import __version__
from gradwire_proto.errors import GradwireError


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="gradwire", description="Work with a gradwire server.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    info = commands.add_parser("info", help="show a server's release, device, ops, limits and usage")
    _add_connection(info)
    info.add_argument("--json", action="store_true", help="print JSON")
    info.set_defaults(run=_info)

    health = commands.add_parser("health", help="exit with status 0 if a server is serving, else 1")
    _add_connection(health)
    health.set_defaults(run=_health)

    load = commands.add_parser(
        "load",
        help="load-test a server",
        description="Load a server, and report throughput, latency, errors and whether its gradients are right.",
    )
    add_load_options(load)
    _add_connection(load)
    load.set_defaults(run=run_load)

    options = parser.parse_args(arguments)
    try:
        sys.exit(options.run(_connect(options), options))
    except GradwireError as error:
        sys.exit(f"gradwire: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _add_connection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", nargs="?", help="host:port (default $GRADWIRE_ADDRESS, then localhost:50051)")
    group = parser.add_argument_group("connection", "A token is read from $GRADWIRE_TOKEN.")
    group.add_argument("--connect-timeout", type=float, default=5.0, metavar="S", help="seconds (default 5)")
    group.add_argument("--tls", action="store_true", help="use TLS, trusting the public authorities")
    group.add_argument("--tls-ca", metavar="FILE", help="use TLS, trusting this authority")
    group.add_argument("--tls-cert", metavar="FILE", help="use mutual TLS with this certificate")
    group.add_argument("--tls-key", metavar="FILE", help="the key of --tls-cert")


def _connect(options: argparse.Namespace) -> Client:
    tls = TLS(ca=options.tls_ca, cert=options.tls_cert, key=options.tls_key)
    return Client(options.address, connect_timeout=options.connect_timeout, tls=tls if tls != TLS() else options.tls)


def _info(client: Client, options: argparse.Namespace) -> int:
    with client:
        server = client.with_options(timeout=options.connect_timeout).describe()
    if options.json:
        print(json.dumps(dataclasses.asdict(server), indent=2))
        return 0
    print(f"gradwire {server.version} on {server.device} ({server.device_name})")
    _print_table("Ops", {name: " ".join(dtypes) for name, dtypes in server.ops.items()})
    _print_table("Reductions", {name: " ".join(dtypes) for name, dtypes in server.reductions.items()})
    _print_table("Limits", {name: f"{value:,}" for name, value in server.limits.items()})
    _print_table("Usage", {name: f"{round(value, 2):,}" for name, value in server.usage.items()})
    return 0


def _health(client: Client, options: argparse.Namespace) -> int:
    with client:
        serving = client._transport.get().serving(options.connect_timeout)
    print("SERVING" if serving else "NOT_SERVING")
    return 0 if serving else 1


def _print_table(title: str, rows: Mapping[str, str]) -> None:
    print(f"\n{title}")
    for name, text in rows.items():
        print(f"  {name:<24}{text}")

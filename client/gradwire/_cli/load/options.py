"""The flags of `gradwire load`."""

import argparse
import contextlib
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from gradwire._cli.load import workload
from gradwire._cli.load.user_loss import parse_loss

_T = TypeVar("_T")


def add_options(parser: argparse.ArgumentParser) -> None:
    what = parser.add_argument_group("what to send")
    one = what.add_mutually_exclusive_group()
    ops = f"{', '.join(workload.OP_NAMES)} (default inverse)"
    one.add_argument("--op", type=_explained(workload.parse_op), default="inverse", help=ops)
    one.add_argument(
        "--mix",
        nargs="+",
        action="extend",
        metavar="ENTRY",
        help="a weighted mix; each entry is OP[:SHAPE[:DTYPE[:AXIS]]][=WEIGHT], such as inverse:32x32=9 qr:512x128=1",
    )
    one.add_argument(
        "--loss",
        type=_explained(parse_loss),
        metavar="FILE.py:FUNCTION",
        help="the value and gradient of your own loss",
    )
    what.add_argument(
        "--arguments",
        default="arguments",
        metavar="NAME",
        help="for --loss: the function in the file that returns its arguments as a tuple (default arguments)",
    )
    shape, dtype, axes = map(_explained, (workload.parse_shape, workload.parse_dtype, workload.parse_axes))
    what.add_argument("--shape", type=shape, default="32,32", help="of the forward op's input (default 32,32)")
    what.add_argument("--dtype", type=dtype, default="float32", help="default float32")
    what.add_argument("--axis", type=axes, default="-1", help="for reductions: integers, or all (default -1)")

    how = parser.add_argument_group("how much", "Each number in --concurrency and --rate is one row of the report.")
    how.add_argument("--concurrency", type=_list(_count), metavar="N,...", help="calls in flight (default 1,8,64)")
    how.add_argument("--rate", type=_list(_positive), metavar="N,...", help="calls per second, as Poisson arrivals")
    how.add_argument("--duration", type=_positive, default=5.0, metavar="S", help="seconds per row (default 5)")
    how.add_argument("--warmup", type=_not_negative, default=1.0, metavar="S", help="before each row (default 1)")
    how.add_argument("--processes", type=_count, metavar="N", help="default: more while they are the bottleneck")
    how.add_argument("--timeout", type=_positive, default=30.0, metavar="S", help="for each call (default 30)")

    result = parser.add_argument_group("the report", "The exit status is 1 on a wrong result or a missed --max-p99.")
    result.add_argument("--max-p99", type=_milliseconds, metavar="MS", help="in ms, or with a unit: 20, 500us, 1.5s")
    result.add_argument(
        "--json", type=_writable, nargs="?", const="-", metavar="FILE", help="write JSON (default stdout)"
    )
    result.add_argument("--plot", type=_image, metavar="FILE", help="draw latency against throughput: .png, .svg, .pdf")
    result.add_argument("--no-check", action="store_true", help="compute nothing locally")


def _explained(parse: Callable[[str], object]) -> Callable[[str], object]:
    """argparse hides the message of a ValueError."""

    def parse_or_explain(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_or_explain


def _list(parse: Callable[[str], _T]) -> Callable[[str], list[_T]]:
    return lambda text: [parse(part) for part in text.split(",")]


def _not_negative(text: str, expected: str = "zero or more") -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not {expected}")


def _positive(text: str) -> float:
    if value := _not_negative(text, "a positive number"):
        return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _milliseconds(text: str) -> float:
    unit, scale = next(pair for pair in (("us", 1e-3), ("ms", 1), ("s", 1e3), ("", 1)) if text.endswith(pair[0]))
    return scale * _positive(text.removesuffix(unit))


def _writable(text: str) -> Path:
    """Checked now, so that a long run is not lost at its end."""
    path = Path(text)
    if text != "-" and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
        raise argparse.ArgumentTypeError(f"cannot write {text}")
    return path


def _image(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text!r} must end in .png, .svg or .pdf")
    return _writable(text)

"""The `tilemul` command. Each subcommand is the `run` function of the module of its name."""

from __future__ import annotations

import argparse
import importlib
import itertools
import math
import sys
from collections.abc import Callable, Sequence

import tilemul as tm
from tilemul._cli._arguments import UsageError

_DTYPES = [
    *("float32", "float64", "float16", "bfloat16", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
]
_BENCH_EXAMPLES = """examples:
  tilemul bench                                  one case of each kind
  tilemul bench dense tccg --plot speed.png      named suites; --list shows them all
  tilemul bench 512x256 256x128                  your own matmul
  tilemul bench 'bij,jk->bki' 64x32x48 48x96     your own einsum
"""


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(word: str) -> float:
        if not 0 < kind(word) < math.inf:
            raise ValueError(word)
        return kind(word)

    return positive_number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tilemul", description="Fast dense, contracted and block-sparse matrix products."
    )
    parser.add_argument("--version", action="version", version=f"tilemul {tm.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    add = commands.add_parser(
        "run",
        help="run a NumPy program with its products on tilemul",
        usage="tilemul run [--report] [--fast-complex] (script.py | -m module) [ARGS ...]",
        description="Runs a program as python does, under tilemul.accelerate().",
    ).add_argument
    add("--report", action="store_true", help="at the end, show where the time in products went")
    add("--fast-complex", action="store_true", help="three real products for a complex one")

    add = commands.add_parser("info", help="show versions, kernels and threads").add_argument
    add("--json", action="store_true", help="print JSON")

    commands.add_parser("demo", help="check and time products and a whole program beside NumPy")

    add = commands.add_parser(
        "bench",
        help="time tilemul beside the installed peers",
        epilog=_BENCH_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    ).add_argument
    add("what", nargs="*", help="names of suites; or subscripts and shapes; or two shapes")
    add("--list", action="store_true", help="list the suites")
    add("--dtype", choices=_DTYPES, metavar="TYPE", help="of your own case, or a filter on suites")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--threads", type=_positive(int), metavar="N", help="for every library")
    add("--rounds", type=_positive(int), default=3, metavar="N", help="turns each (default: 3)")
    add(
        "--seconds", type=_positive(float), default=0.05, metavar="S", help="a turn (default: 0.05)"
    )
    add("--json", nargs="?", const="-", metavar="FILE", help="write JSON, by default to stdout")
    add("--plot", nargs="?", const="tilemul-bench.png", metavar="FILE", help="draw a chart")

    add = commands.add_parser("tune", help="find and store the fastest plan").add_argument
    add("what", nargs="+", help="subscripts and a shape per operand, or two shapes for matmul")
    add("--dtype", choices=_DTYPES, default="float32", metavar="TYPE", help="default: float32")
    add("--budget", type=_positive(float), default=5, metavar="S", help="seconds (default: 5)")
    return parser


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    """What follows the options of `run` is Python's, and argparse must not read it."""
    count = len(arguments)
    if count and arguments[0] == "run":
        own = itertools.takewhile(lambda word: word.startswith(("--", "-h")), arguments[1:])
        count = 1 + len(list(own))
    words = [word for word in arguments[:count] if word != "--" or arguments[0] != "run"]
    return _parser().parse_args(words, argparse.Namespace(program=arguments[count:]))


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = _parse(sys.argv[1:] if arguments is None else arguments)
    try:
        status: int = importlib.import_module(f"{__name__}._{options.command}").run(options)
    except (UsageError, RuntimeError, ImportError, OSError, MemoryError) as error:
        print(f"tilemul {options.command}: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    return status

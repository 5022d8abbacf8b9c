"""The command line. The environment is set before NumPy is imported, because it reads it then."""

import argparse
import sys
from pathlib import Path

from bench.harness.environment import prepare_environment


def _parse_size(text: str) -> tuple[int, int]:
    rows, _, columns = text.replace(",", "").partition("x")
    try:
        size = int(float(rows)), int(float(columns))
    except ValueError, OverflowError:
        size = 0, 0
    if size[0] < 2 or size[1] < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not ROWSxCOLUMNS, such as 1e6x32")
    return size


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Time gramfit beside its peers. With no arguments: a sample of the benchmarks.",
    )
    add = parser.add_argument_group("what to run").add_argument
    add(
        "benchmarks",
        nargs="*",
        help="suites, or names of benchmarks, or patterns: fit/tall, '*x32-F*'",
    )
    add("--full", action="store_true", help="every suite")
    add(
        "--targets",
        action="store_true",
        help="only the benchmarks and implementations that a target needs",
    )
    add("--quick", action="store_true", help="two benchmarks per group: cpp only, on smaller data")
    add("--baseline", type=Path, metavar="DIRECTORY", help="also time the gramfit package in it")
    add("--shape", type=_parse_size, nargs="+", metavar="ROWSxCOLUMNS", help="fits of these shapes")
    add("--layout", nargs="+", choices=["C", "F", "strided"], default=["C"], help="for --shape")
    add(
        "--dtype",
        nargs="+",
        choices=["float64", "float32"],
        default=["float64"],
        help="for --shape",
    )
    add(
        "--random",
        type=_parse_count,
        metavar="N",
        help="N fits of random shapes, layouts and dtypes",
    )
    add("--seed", type=_parse_count, help="repeat the draw of an earlier --random")
    add(
        "--skip",
        nargs="+",
        default=[],
        metavar="BENCHMARK",
        help="leave these suites or benchmarks out",
    )
    add(
        "--only",
        nargs="+",
        metavar="TEXT",
        help="only implementations with such a text in their name",
    )
    add(
        "--list",
        action="store_true",
        help="print the benchmarks and their targets, and run nothing",
    )
    add = parser.add_argument_group("how to run it").add_argument
    add("--avx2", action="store_true", help="limit gramfit and the peers to AVX2")
    add(
        "--rounds",
        type=_parse_count,
        default=3,
        help="samples for each implementation (default: 3)",
    )
    add("--smoke", action="store_true", help="tiny data: checks the answers, but no speed target")
    add = parser.add_argument_group("reports").add_argument
    add("--output", type=Path, metavar="STEM", help="default: bench/results/DATE-TIME")
    add("--merge", type=Path, nargs="+", metavar="JSON", help="one report from earlier runs")
    return parser


def main() -> int:
    parser = _build_parser()
    arguments = parser.parse_args()
    prepare_environment(arguments.avx2)
    from bench.command import execute
    from bench.selection import UsageError

    try:
        return execute(arguments)
    except UsageError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())

"""Runs the cases in a child process, so that even a crash names its case."""

import argparse
import faulthandler
import multiprocessing
import sys

from threadpoolctl import threadpool_limits

from fuzz import run_case

MAX_FAILURES = 10


def report(seed, number, what):
    print(f"case {number}: {what}", flush=True)
    print(f"  replay: python -m fuzz --seed {seed} --first {number} --count 1", flush=True)


def work(seed, end, current, failures):
    faulthandler.enable()
    threadpool_limits(1, user_api="blas")
    while current.value < end and failures.value < MAX_FAILURES:
        try:
            run_case(seed, current.value)
        except AssertionError as error:
            report(seed, current.value, error)
            failures.value += 1
        current.value += 1
        if current.value % 50_000 == 0:
            print(f"{current.value} cases", file=sys.stderr, flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--count", type=int, default=100_000)
    options = parser.parse_args()
    context = multiprocessing.get_context("fork")
    current, failures = context.RawValue("q", options.first), context.RawValue("q", 0)
    end = options.first + options.count
    while current.value < end and failures.value < MAX_FAILURES:
        child = context.Process(target=work, args=(options.seed, end, current, failures))
        child.start()
        child.join()
        if child.exitcode:
            report(options.seed, current.value, f"the process ended with {child.exitcode}")
            failures.value += 1
            current.value += 1
    print(f"{current.value - options.first} cases, {failures.value} failed")
    return 1 if failures.value else 0


sys.exit(main())

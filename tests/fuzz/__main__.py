"""Runs the cases in a child process, so that even a crash names its case."""

import argparse
import faulthandler
import multiprocessing
import os
import sys

from threadpoolctl import threadpool_limits

from fuzz import KINDS, gpu, run_case

MAX_FAILURES = 10


def report(options, number, what):
    flags = f"{'--gpu ' * options.gpu}--seed {options.seed} --first {number} --count 1"
    flags += f" --only {options.only}" if options.only else ""
    print(f"case {number}: {what}\n  replay: python -m fuzz {flags}", flush=True)


def work(options, end, current, failures):
    faulthandler.enable()
    # With more threads than cores, PyTorch's idle ones would spin through half of the time.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if options.gpu:
        os.environ["TILEMUL_TORCH_BACKEND"] = "triton"
        gpu.device()
    threadpool_limits(1, user_api="blas")
    kinds = gpu.KINDS if options.gpu else KINDS
    if options.only:
        kinds = {x: share for x, share in kinds.items() if x.__module__ == f"fuzz.{options.only}"}
    while current.value < end and failures.value < MAX_FAILURES:
        try:
            run_case(options.seed, current.value, kinds)
        except AssertionError as error:
            report(options, current.value, error)
            failures.value += 1
        current.value += 1
        if current.value % 50_000 == 0:
            print(f"{current.value} cases", file=sys.stderr, flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz")
    modules = sorted({kind.__module__.removeprefix("fuzz.") for kind in KINDS})
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--only", choices=modules, help="try only the kinds of this module")
    parser.add_argument("--gpu", action="store_true", help="try the Triton kernels instead")
    options = parser.parse_args()
    context = multiprocessing.get_context("fork")
    current, failures = context.RawValue("q", options.first), context.RawValue("q", 0)
    end = options.first + options.count
    while current.value < end and failures.value < MAX_FAILURES:
        child = context.Process(target=work, args=(options, end, current, failures))
        child.start()
        child.join()
        if child.exitcode:
            report(options, current.value, f"the process ended with {child.exitcode}")
            failures.value += 1
            current.value += 1
    print(f"{current.value - options.first} cases, {failures.value} failed")
    return 1 if failures.value else 0


sys.exit(main())

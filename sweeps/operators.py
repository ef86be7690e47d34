"""Compares torch's OpInfo operators on a virtual GPU with the CPU, forward and backward.

It tries each type that CUDA's kernel takes. Where the CPU's does not, the CPU computes in a wider
one. An operator agrees if every sample tried does. The exit status is 1 if any is wrong, or if
fewer than 99% agree.
"""

import argparse
import multiprocessing
import os
import sys
from collections import defaultdict

from pytest_distrepro import _virtual

AGREES, RAISES, WRONG, NO_REFERENCE = "agree", "raise", "are wrong", "have no CPU result"
TARGET = 0.99
# Relative to each value, and to the largest. In 16 bits the CPU rounds more often than a GPU does.
TOLERANCES = {"float32": 1e-4, "complex64": 1e-4, "float16": 1e-2, "bfloat16": 6e-2}
TOLERANCES |= dict.fromkeys(["int64", "int32", "uint8", "bool"], 1e-4)  # Results may be floats.


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these operators")
    parser.add_argument("--dtype", choices=TOLERANCES, action="append", help="(default: all)")
    parser.add_argument("--samples", type=int, default=5, help="for each operator")
    options = parser.parse_args()
    options.dtype = options.dtype or list(TOLERANCES)
    return options


def work(*arguments):
    import _opinfo  # It starts CUDA, which only a worker may.

    _opinfo.main(*arguments)


def sweep(options):
    """Yields the name and type, the outcome and the reason for each operator and type."""
    done = 0
    while True:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        spawning = multiprocessing.get_context("spawn")
        worker = spawning.Process(target=work, args=(options, done, theirs))
        worker.start()
        theirs.close()
        name = None
        try:
            while name := ours.recv():
                yield name, *ours.recv()
                done, name = done + 1, None
            return
        except EOFError:
            worker.join()
        if name:
            yield name, WRONG, f"the process ended with {worker.exitcode}"
            done += 1
        elif worker.exitcode:
            sys.exit(2)


def main():
    options = parse_options()
    os.environ |= _virtual.variables(1, os.environ, print)
    by_dtype = {dtype: defaultdict(list) for dtype in options.dtype}
    for (name, dtype), outcome, reason in sweep(options):
        by_dtype[dtype][outcome].append(f"{name}  {' '.join(reason.split())[:200]}")
    verdicts = [summarize(dtype, by_outcome) for dtype, by_outcome in by_dtype.items()]
    return 0 if all(verdicts) else 1


def summarize(dtype, by_outcome):
    """Prints the outcomes in one type, and returns whether they are good enough."""
    for outcome in (AGREES, RAISES, WRONG, NO_REFERENCE):
        print(len(by_outcome[outcome]), outcome)
        if outcome != AGREES:
            print("".join(f"  {line}\n" for line in by_outcome[outcome]), end="")
    compared = sum(len(by_outcome[outcome]) for outcome in (AGREES, RAISES, WRONG))
    share = len(by_outcome[AGREES]) / max(1, compared)
    print(f"{share:.1%} of those with a CPU result agree in {dtype}\n")
    return not by_outcome[WRONG] and share >= TARGET


if __name__ == "__main__":
    sys.exit(main())

"""Runs a sweep's trial for many seeds, in a few processes, and counts the results."""

import argparse
import multiprocessing
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from pytest_distrepro._launch.forkserver.messages import Job
from pytest_distrepro._launch.launcher import Launcher
from pytest_distrepro._rank.bodies import Call


def run_world(launcher, spec, function, *args):
    return launcher.run(spec, Job(Call.of(function, *args)), echo=lambda *_: None)


def _share(trial, seeds):
    results = Counter()
    with Launcher() as launcher:
        for seed in seeds:
            try:
                results[trial(launcher, seed)] += 1
            except AssertionError as error:
                print(f"seed {seed}: {error}\n", flush=True)
                results["WRONG"] += 1
    return results


def sweep(trial, count, description):
    """`trial(launcher, seed)` asserts that all is right, and returns a label for what it saw."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--count", type=int, default=count)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=os.cpu_count() + 1)
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    shares = [seeds[start :: options.jobs] for start in range(options.jobs)]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        results = sum(pool.map(_share, [trial] * options.jobs, shares), Counter())
    for label, times in sorted(results.items()):
        print(f"{times:6}  {label}")
    sys.exit("WRONG" in results)

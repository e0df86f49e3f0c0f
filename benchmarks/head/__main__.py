"""Measure the pool head, NeRP and the labelling loop on 30 datasets, or select the head's settings."""

import argparse
from ast import literal_eval
from unittest.mock import patch

from threadpoolctl import threadpool_limits

from benchmarks.accuracy.data import BenchmarkData
from benchmarks.head import aerial, loop, nerp_flips, report, timing, tune
from benchmarks.head.data import BACKBONES, PRECOMPUTED_BACKBONES
from benchmarks.head.problems import iter_small_problems, load_problems
from benchmarks.head.scenarios import SCENARIOS

COMMANDS = ("report", "nerp", "loop", "aerial", "tune", "time")
GROUPS = ("full", "subset", "attribute", "coop")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.head", description=__doc__)
    parser.add_argument("command", nargs="?", choices=COMMANDS, default="report")
    parser.add_argument("--backbones", nargs="+", choices=BACKBONES, default=PRECOMPUTED_BACKBONES)
    parser.add_argument("--cached-only", action="store_true", help="skip the datasets that are not yet encoded")
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS, help="the problems to report on")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, help="the scenarios to report on")
    parser.add_argument("--parts", nargs="+", choices=loop.PARTS, default=loop.PARTS, help="of the labelling loop")
    example = "nerp.correctors.pool.em.STEP_COUNT=10"
    parser.add_argument("--constant", action="append", default=[], help=f"override a constant, as in {example}")
    data, arguments = BenchmarkData.from_arguments(parser)
    for override in arguments.constant:
        name, _, value = override.partition("=")
        patch(name, literal_eval(value)).start()
    if arguments.command == "time":
        timing.print_timings()
        return
    if arguments.command == "aerial":
        aerial.print_aerial_gains(data)
        return
    problem_lists = [load_problems(data, name, cached_only=arguments.cached_only) for name in arguments.backbones]
    with threadpool_limits(1):  # the matrices are too small for more threads
        if arguments.command == "tune":
            tune.write_settings(data, [problem for problems in problem_lists for problem in problems])
            return
        for problems in problem_lists:
            if arguments.command == "loop":
                loop.print_measurements(data, problems, arguments.parts)
            elif arguments.command == "nerp":
                nerp_flips.print_nerp_gains(data, problems)
            else:
                _print_reports(data, problems, arguments.groups, arguments.scenarios)


def _print_reports(data, full_problems, groups, scenario_names):
    problems = [*full_problems, *(small for problem in full_problems for small in iter_small_problems(problem))]
    if "coop" in groups:
        from benchmarks.head.coop import iter_coop_problems  # imports torch

        problems += iter_coop_problems(data, full_problems)
    for group in groups:
        members = [problem for problem in problems if problem.group == group]
        default_names = SCENARIOS if group == "full" else report.SMALL_PROBLEM_SCENARIOS
        if members:
            report.print_report(data, members, scenario_names or default_names)


if __name__ == "__main__":
    main()

"""Print what each corrector gains on real images, as Markdown. Features and tuned models are cached."""

import argparse
import os

from benchmarks.accuracy import mma, paper, runs
from benchmarks.accuracy.data import BenchmarkData
from nerp.cli import NO_ANALYTICS

PARTS = {"runs": runs.main, "mma": mma.main, "paper": paper.main}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="runs by default; also mma and paper")
    data, arguments = BenchmarkData.from_arguments(parser)
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()!r}, only {', '.join(PARTS)}")
    os.environ.update(NO_ANALYTICS, PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="CRITICAL")
    for part in arguments.parts or ("runs",):
        PARTS[part](data)


if __name__ == "__main__":
    main()

"""Runs suites, and prints each as a Markdown table of ratios from this one run."""

import argparse
import compileall
import importlib
import statistics

import streamsgd
import streamsgd_producer
from streamsgd.process import prepare_libraries

SUITES = ["learn", "shapes", "labels", "replay", "fit", "python_api", "serving", "small_work"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)}")
    prepare_libraries()  # as the command line does; peers get the same
    for folder in (*streamsgd.__path__, *streamsgd_producer.__path__):
        compileall.compile_dir(folder, quiet=1)  # as installing does, and did for the peers
    for name in arguments.suites or SUITES:
        print(f"\n## {name}\n", flush=True)
        suite = importlib.import_module(f"benchmarks.{name}")
        if name == "small_work":
            print("| Case | Measured |\n|---|--:|")
            for case, result in suite.measure(arguments.repeats):
                print(f"| {case} | {result} |", flush=True)
            continue
        print("| Case | Against | Ours, rows/s | Theirs | Ratio (range) |\n|---|---|--:|--:|--:|")
        for measured in suite.measure(arguments.repeats):
            if isinstance(measured, str):  # a note, after the table
                print(f"\n{measured}", flush=True)
                continue
            case, peer, ours, theirs = measured
            ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
            spread = f"{_short(min(ratios))} to {_short(max(ratios))}"
            rates = " | ".join(
                f"{float(f'{statistics.median(r):.3g}'):,.0f}" for r in (ours, theirs)
            )
            ratio = _short(statistics.median(ratios))
            print(f"| {case} | {peer} | {rates} | **{ratio}x** ({spread}) |", flush=True)


def _short(ratio: float) -> str:
    return f"{ratio:.0f}" if ratio >= 20 else f"{ratio:.1f}" if ratio >= 3 else f"{ratio:.2f}"


if __name__ == "__main__":
    main()

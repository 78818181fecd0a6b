"""python -m tests.chaos --faults 1000 --seed 1"""

import argparse
import logging
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.chaos.replay import chaos_of_a_replay
from tests.chaos.run import chaos


def main() -> int:
    parser = argparse.ArgumentParser(description="Break learners, and check what they learned.")
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--replay", action="store_true", help="break a replay instead")
    parser.add_argument("--terms", help="for the learners, such as auto")
    parser.add_argument("--labels", action="store_true", help="send the targets later, apart")
    arguments = parser.parse_args()
    logging.getLogger("streamsgd").setLevel(logging.ERROR)  # of the unbroken run
    logs = Path(tempfile.mkdtemp(prefix="streamsgd-chaos-"))
    print(f"Seed {arguments.seed}. The logs are in {logs}.", flush=True)
    of_learners = partial(chaos, terms=arguments.terms, joins=arguments.labels)
    run = chaos_of_a_replay if arguments.replay else of_learners
    result = run(arguments.faults, arguments.seed, logs)
    print(result)
    return 1 if result.violations else 0


if __name__ == "__main__":
    sys.exit(main())

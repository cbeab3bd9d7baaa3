"""A process that takes turns with whichever bpnet it imports, on orders that it reads as JSON."""

from __future__ import annotations

import json
import sys
import warnings

import bpnet
from benchmarks.beside.trials import TRIALS, Trials


def main() -> None:
    warnings.simplefilter("ignore")  # the estimators warn that they were stopped early
    trials: Trials = iter(())
    print(json.dumps([bpnet.__file__, list(TRIALS)]), flush=True)
    for order, *arguments in map(json.loads, sys.stdin):
        answer: object = None
        if order == "start":
            trials = TRIALS[arguments[0]](arguments[1])
        elif order == "next":
            answer, trial = next(trials, (None, float))
        else:
            answer = trial()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()

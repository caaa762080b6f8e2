"""Runs one library's jobs, one JSON line each. The process stays, so rounds do not repeat its imports."""

import gc
import importlib
import json
import os
import sys

from tests.bench.workloads import Workload

if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    side = importlib.import_module(f"tests.bench.sides.{sys.argv[1]}")
    gc.freeze()
    for line in sys.stdin:
        work, batches, options = json.loads(line)
        print(json.dumps(side.train(Workload(*work), batches, **options)), file=answers, flush=True)

"""Prints the table of docs/reliability.md, and exits 1 if any trial had a problem."""

from __future__ import annotations

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.chaos import sweeps
from benchmarks.chaos.campaign import Campaign
from benchmarks.chaos.faults import FAULTS
from benchmarks.harness import print_table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("results/chaos"))
    options = parser.parse_args()
    campaign = Campaign(options.out, options.seed)

    def told(number: int) -> dict[str, Any]:
        result = campaign.trial(number)
        ending = "; ".join(result["problems"]) or "right"
        print(f"{number}: {result['fault']} in {result['sweep']}, status {result['first']}: {ending}", file=sys.stderr)
        return result

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(campaign.usual, sweeps.SWEEPS))
        results = list(pool.map(told, range(options.trials)))
    groups = {fault: [one for one in results if one["fault"] == fault] for fault in FAULTS} | {"All": results}
    rows = [
        [name, len(own), sum(one["first"] in (0, 1) for one in own), sum(not one["problems"] for one in own)]
        for name, own in groups.items()
    ]
    print_table(["Fault", "Trials", "The disturbed command still reached the verdict", "Every check held"], rows)
    return int(any(one["problems"] for one in results))


sys.exit(main())

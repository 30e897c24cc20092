"""Runs a range of seeds, and prints what they exercised: `python -m tests.chaos FIRST END`."""

import argparse
import math
import time
import traceback
from collections import Counter

from tests.chaos.fleet import run_seed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int, help="one past the last seed")
    parser.add_argument("--minutes", type=float, default=math.inf, help="No seed begins after so long.")
    options, seen, failed = parser.parse_args(), Counter(), []
    deadline = time.monotonic() + 60 * options.minutes
    for seed in range(options.first, options.end):
        if time.monotonic() > deadline:
            break
        seen["seeds"] += 1
        try:
            seen.update(run_seed(seed))
            print(f"seed {seed} passed; {seen['requests']:,} requests and {seen['kills']:,} kills so far", flush=True)
        except Exception:
            failed.append(seed)
            print(f"seed {seed} failed:\n{traceback.format_exc(limit=-3)}", flush=True)
    for name, number in sorted(seen.items()):
        print(f"{number:>12,} {name}")
    print(f"failed seeds: {failed}" if failed else f"all {seen['seeds']} seeds passed")
    return bool(failed)


if __name__ == "__main__":
    raise SystemExit(main())

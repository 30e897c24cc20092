"""Mixed traffic against one deployment in tiny pools, with rude clients and killed ranks. Exits 1 on any fault."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.soak import deployments
from tests.soak.catalogue import answer_of, write_catalogue
from tests.soak.client import Client
from tests.soak.footprints import SHORTEST_LIFE_S
from tests.soak.ledger import Ledger
from tests.soak.run import soak


def main():
    options, ledger = _options(), Ledger()
    print(f"asking the plain deployment; logs and samples go to {options.output}", file=sys.stderr, flush=True)
    with deployments.plain(options.kernel_cache) as plain:
        catalogue = write_catalogue(Client(plain.url), options.conversations)
    print(f"it answered {sum(map(len, catalogue))} requests; starting the soak", file=sys.stderr, flush=True)
    trends = soak(options, catalogue, ledger)
    _hear_divergences(ledger, options.kernel_cache)
    for name in [name for name, count in ledger.counts.items() if not count]:
        ledger.fault(f"never exercised: {name}")
    _print_summary(ledger, trends)
    return 1 if ledger.faults else 0


def _options():
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--profile", choices=deployments.PROFILES, default="tep", help="the layout")
    parser.add_argument("--users", type=int, default=8, help="clients at once")
    parser.add_argument("--conversations", type=int, default=144, help="in the catalogue, of up to 3 turns each")
    parser.add_argument("--output", type=Path, help="a folder for logs and samples; by default a temporary one")
    parser.add_argument("--kernel-cache", type=Path, help="a folder that runs can share; by default one in the output")
    options = parser.parse_args()
    options.output = (options.output or Path(tempfile.mkdtemp(prefix="soak-"))).resolve()
    options.output.mkdir(parents=True, exist_ok=True)
    options.kernel_cache = (options.kernel_cache or options.output / "kernels").resolve()
    options.kernel_cache.mkdir(parents=True, exist_ok=True)
    return options


def _hear_divergences(ledger, kernel_cache):
    if not ledger.divergences:
        return
    with deployments.plain(kernel_cache) as plain:
        for each in ledger.divergences:
            if each.is_a_tie(partial(answer_of, Client(plain.url))):
                ledger.count("distinct divergences that were ties")
            else:
                right = each.turn.expected.choices[each.choice].token_ids[: len(each.token_ids)]
                ledger.fault(f"{each.name}, choice {each.choice}: a wrong answer, {list(each.token_ids)} for {right}")


def _print_summary(ledger, trends):
    print(*(f"{count:>10,}  {name}" for name, count in ledger.counts.items()), sep="\n")
    print(f"\n{'after warm-up -> at the end':<48}{'minutes':>8}{'private MiB':>18}{'descriptors':>14}{'threads':>14}")
    for process, minutes, before, after, judged in trends:
        memory = f"{before.memory_mib:.1f} -> {after.memory_mib:.1f}"
        counts = "".join(f"{f'{old:.0f} -> {new:.0f}':>14}" for old, new in zip(before[1:], after[1:], strict=True))
        print(f"{process:<48}{minutes:>8.1f}{memory:>18}{counts}{'' if judged else '  *'}")
    print(f"* not judged: it lived for less than {SHORTEST_LIFE_S // 60} minutes\n")
    print(*(fault.splitlines()[0][:200] for fault in ledger.faults[-20:]), f"faults: {len(ledger.faults)}", sep="\n")


if __name__ == "__main__":
    sys.exit(main())

"""Loads and runs damaged models (tests/fuzz/damage.py), each in a capped process, and prints the seeds that fail.

python -m bench.damage 5000 --device emulated
"""

from __future__ import annotations

import argparse
import sys

from tests.fuzz.damage import Damage, small_models
from tests.support.capped import capped


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=int)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--device", choices=("cpu", "emulated"), default="cpu")
    parser.add_argument("-k", dest="text", default="", help="only rows of tests/cases whose names hold this")
    arguments = parser.parse_args()
    rows, failed, ran = [name for name in small_models() if arguments.text in name], 0, 0
    for seed in range(arguments.first, arguments.first + arguments.models):
        damage = Damage(seed, rows)
        try:
            ran += capped(damage.check, arguments.device, seconds=10)
        except AssertionError as error:
            failed += 1
            print(f"seed {seed}: {damage.row}: {damage.how!a}: {' '.join(str(error).split())[:300]!a}", flush=True)
    print(f"{failed} of {arguments.models} failed on {arguments.device}; {ran} still ran, and the others were refused")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())

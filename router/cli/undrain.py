"""Let a drained worker take requests again."""

import json
from argparse import Namespace

from .admin_client import call, printable
from .drain import add_worker_argument

configure = add_worker_argument


def run(args: Namespace) -> int:
    report = call(args, "POST", "/undrain", {"worker": args.worker, "local": args.local})
    print(json.dumps(report) if args.json else printable(f"{', '.join(report['workers'])}: no longer drained."))
    return 0

"""Check a fleet end to end, and give the remedy for each fault."""

import json
from argparse import Namespace
from collections import Counter
from typing import TYPE_CHECKING

from ..config.flag_parser import Parser
from ..config.flag_types import number
from .admin_client import add_admin_client_flags, call, given_token, printable

if TYPE_CHECKING:
    from ..tools.doctor.findings import Finding


def configure(parser: Parser) -> None:
    add_admin_client_flags(parser)
    parser.flag("--url", "the router's inference port (default: the one that it reports)", metavar="URL")
    parser.flag("--api-key", "the workers' API key", metavar="KEY")
    parser.flag("--tenant-key", "a key of the router's own (default: --api-key)", metavar="KEY")
    parser.flag("--worker-admin-token", "the workers' and sidecars' admin token", metavar="TOKEN")
    parser.flag("--worker-admin-token-file", "a file that holds it", metavar="FILE")
    parser.flag("--model", "check only the workers that serve this name", metavar="NAME")
    parser.flag("--timeout-s", "the longest wait for one reply", 60.0, type=number(0.01), metavar="S")


def run(args: Namespace) -> int:
    import msgspec

    from worker.net.http import normalize_url

    from ..tools.doctor.calls import Access, Calls
    from ..tools.doctor.examination import examine

    call(args, "GET", "/workers")  # a wrong URL or token gets the same error as in every command
    token = given_token("--admin-token", args.admin_token, args.admin_token_file)
    worker_token = given_token("--worker-admin-token", args.worker_admin_token, args.worker_admin_token_file)
    access = Access(
        normalize_url(args.admin_url), token, args.api_key, worker_token, args.timeout_s, args.tenant_key, args.admin_ca
    )
    findings = []
    calls = Calls(access)
    for finding in examine(calls, args.url and normalize_url(args.url), args.model):
        findings.append(finding)
        if not args.json:
            print(printable(_line(finding)), flush=True)
    counts = Counter(finding.status for finding in findings)
    if args.json:
        print(json.dumps({"ok": not counts["fault"], "checks": msgspec.to_builtins(findings)}))
    else:
        print(f"Checks: {len(findings)}. Faults: {counts['fault']}. Warnings: {counts['warning']}.")
    return 1 if counts["fault"] else 0


def _line(finding: "Finding") -> str:
    status = finding.status.upper() if finding.status == "fault" else finding.status
    worker = f"{finding.worker}: " if finding.worker else ""
    line = f"{status:<8}{finding.check:<10}{worker}{finding.detail}"
    return f"{line}. Remedy: {finding.remedy}" if finding.remedy else line

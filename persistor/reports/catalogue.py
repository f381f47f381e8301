"""The op catalogue as a list."""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence

from persistor.reports import markdown_markup as markdown
from persistor.reports.writing import STANDARD_OUTPUT, ReportOptions, write_report
from persistor.suite.catalogue import LEFT_OUT
from persistor.suite.labels import Label

_ROOM_FOR_OPS = 50_000


def print_catalogue(cases: Sequence[Label], options: ReportOptions, *, left_out: bool) -> None:
    """Standard output gets the names alone, a line each, so that a script can read them."""
    reasons = LEFT_OUT if left_out else {}
    if options.json:
        listing = [
            {"name": case.path, "op": case.op, "dtype": case.dtype, "edges": sorted(case.edges)}
            for case in cases
        ]
        document = {"version": 1, "cases": listing, "left_out": reasons}
        write_report(options.json, [f"{json.dumps(document, indent=1)}\n".encode()])
    if options.markdown:
        by_op = Counter(case.op for case in cases)
        rows = ([markdown.code(op), f"{count:,}"] for op, count in by_op.items())
        heading = f"### persistor suite: {len(cases):,} cases of {len(by_op):,} ops"
        table = markdown.table(("Op", "Cases"), rows, len(by_op), _ROOM_FOR_OPS)
        write_report(options.markdown, [markdown.document(heading, table)])
    if STANDARD_OUTPUT not in (options.json, options.markdown):
        print(*(case.path for case in cases), sep="\n", flush=True)
    by_reason = defaultdict(list)
    for op, reason in reasons.items():
        by_reason[reason].append(op)
    for reason, ops in by_reason.items():
        print(f"Left out: {', '.join(ops)}. {reason}", file=sys.stderr)
    ops, pairs = [case.op for case in cases], {(case.op, case.dtype) for case in cases}
    counts = f"{len(cases):,} cases of {len(set(ops)):,} ops, in {len(pairs):,} pairs"
    print(f"{counts} of op and dtype.", file=sys.stderr)

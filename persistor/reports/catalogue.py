import json
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from persistor.reports.html import as_html
from persistor.reports.tables import Table, as_markdown, code
from persistor.reports.writing import (
    STANDARD_OUTPUT,
    ReportOptions,
    check_report_paths,
    write_report,
)
from persistor.suite.labels import KERNEL_BEHAVIOUR, Label


def write_catalogue(
    cases: Sequence[Label], left_out: Mapping[str, str], options: ReportOptions
) -> None:
    """Prints the name of each suite case on its own line, and writes the requested reports."""
    check_report_paths(options)
    by_op = Counter(case.op for case in cases)
    counts = f"{len(cases):,} cases of {len(by_op):,} ops"
    table = Table(("Op", "Cases"), [(code(op), f"{count:,}") for op, count in by_op.items()])
    if options.json:
        listing = [
            {"name": case.path, "op": case.op, "dtype": case.dtype, "edges": sorted(case.edges)}
            | {KERNEL_BEHAVIOUR: case.is_kernel_behaviour}
            for case in cases
        ]
        document = {"version": 1, "cases": listing, "left_out": left_out}
        write_report(options.json, [f"{json.dumps(document, indent=1)}\n".encode()])
    if options.markdown:
        write_report(options.markdown, [as_markdown(f"persistor suite: {counts}", [table])])
    if options.html:
        rows = [(code(case.path), case.dtype, ", ".join(sorted(case.edges))) for case in cases]
        blocks = [table, Table(("Case", "Dtype", "Edge kinds"), rows)]
        write_report(options.html, [as_html(f"persistor suite: {counts}", blocks)])
    if STANDARD_OUTPUT not in (options.json, options.markdown):
        print(*(case.path for case in cases), sep="\n", flush=True)
    ops_by_reason = defaultdict(list)
    for op, reason in left_out.items():
        ops_by_reason[reason].append(op)
    for reason, ops in ops_by_reason.items():
        print(f"Left out: {', '.join(ops)}. {reason}", file=sys.stderr)
    pairs = {(case.op, case.dtype) for case in cases}
    print(f"{counts}, in {len(pairs):,} pairs of op and dtype.", file=sys.stderr)

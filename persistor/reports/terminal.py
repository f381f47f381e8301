from persistor.reports.tables import printable as printable
from persistor.reports.wording import explanation


def listing_text(results):
    width = max((len(result.name) for result in results), default=0)
    return "".join(printable(f"{r.name:<{width}}  {explanation(r)}\n") for r in results)

"""Finds the op that makes a runtime, or a changed model, differ from a golden.

The modules of this package share these terms:

- The *runtime* is the importer under test. TensorFlow's values are taken as correct.
- An op is *at fault* if the runtime fails on it although the op's inputs are correct. The earliest
  such op that causes the fixture's failure is the *first divergence*.
- A *trial* runs one subgraph on the runtime and on TensorFlow, and compares the two.
- An op runs *alone* in a subgraph that feeds it TensorFlow's values for all of its inputs. It runs
  *in place* in a subgraph that also has every op before it.
- To *substitute* an op is to remove it and feed TensorFlow's values for its outputs.
- An op is *confirmed* if substituting it removes the failure. Otherwise it is a *suspect*.
"""

from dataclasses import dataclass

from persistor.compare.tolerance import NO_OVERRIDE, ToleranceOverride


@dataclass(frozen=True)
class ReplayOptions:
    """Options for running a fixture on a runtime, comparing it, and searching for faulty ops."""

    tolerance: ToleranceOverride = NO_OVERRIDE
    evidence: bool = False
    trust: bool = False
    lift: bool = True
    dynamic: bool = False
    allow_rounding: bool = False
    all_ops: bool = False
    all_wrong_ops: bool = False
    """Whether to search all ops if the first faulty op does not explain every wrong value."""
    typed_ops: bool = False
    """Whether the result records each op's dtype, which known-failures rules can match."""

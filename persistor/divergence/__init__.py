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


@dataclass(frozen=True, kw_only=True)
class ReplayOptions:
    """Options for running a fixture on a runtime, comparing it, and searching for faulty ops."""

    tolerance: ToleranceOverride = NO_OVERRIDE
    evidence: bool = False
    """Whether failed tensors get histograms and pictures."""
    trust: bool = False
    lift: bool = True
    """Whether constant data is turned into inputs, so that a converter cannot precompute it."""
    dynamic: bool = False
    """Whether unknown input dimensions stay unknown, instead of being fixed to the stored sizes."""
    allow_rounding: bool = False
    """Whether a tensor outside its tolerance still passes if rounding explains the difference."""
    all_ops: bool = False
    """Whether a search goes on past the first op at fault."""
    all_wrong_ops: bool = False
    """Whether to search all ops if the first faulty op does not explain every wrong value."""
    typed_ops: bool = False
    """Whether the result records each op's dtype, which known-failures rules can match."""

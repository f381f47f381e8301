"""The catalogue of op cases. Listing it and drawing its inputs need no TensorFlow."""

from persistor.suite.catalogue import all_cases, cases_of, family_of, op_names
from persistor.suite.edges import Edge, EdgeClass
from persistor.suite.left_out import LEFT_OUT
from persistor.suite.op_case import OpCase, Unordered

__all__ = [
    "LEFT_OUT",
    "Edge",
    "EdgeClass",
    "OpCase",
    "Unordered",
    "all_cases",
    "cases_of",
    "family_of",
    "op_names",
]

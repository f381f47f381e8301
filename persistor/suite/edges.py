"""The conditions under which importers go wrong."""

from enum import Enum, StrEnum


class EdgeClass(StrEnum):
    """The classes that reported importer bugs fall into."""

    INDICES = "indices"
    WINDOWS = "windows"
    ATTRIBUTES = "attributes"
    NOT_FINITE = "not finite"
    SIGNS = "signs"
    SIZES = "sizes"
    TIES = "ties"
    GRAPHS = "graphs"


class Edge(Enum):
    """One kind of edge that a case can hold, and its class."""

    NEGATIVE_INDEX = "negative index", EdgeClass.INDICES
    OUT_OF_RANGE = "out of range", EdgeClass.INDICES
    MASKS = "masks", EdgeClass.INDICES
    DUPLICATES = "duplicates", EdgeClass.INDICES
    PADDING = "padding", EdgeClass.WINDOWS
    STRIDE = "stride", EdgeClass.WINDOWS
    DILATION = "dilation", EdgeClass.WINDOWS
    KERNEL_SHAPE = "even or flat kernel", EdgeClass.WINDOWS
    ATTRIBUTE = "attribute off its default", EdgeClass.ATTRIBUTES
    DEFAULTS_LEFT_OUT = "defaults left out", EdgeClass.ATTRIBUTES
    NAN = "NaN", EdgeClass.NOT_FINITE
    INFINITY = "infinity", EdgeClass.NOT_FINITE
    MIXED_SIGNS = "mixed signs", EdgeClass.SIGNS
    ZERO = "zero", EdgeClass.SIGNS
    EMPTY = "empty", EdgeClass.SIZES
    SCALAR = "scalar", EdgeClass.SIZES
    LONG = "long", EdgeClass.SIZES
    HIGH_RANK = "rank 5 or more", EdgeClass.SIZES
    BROADCAST = "broadcast", EdgeClass.SIZES
    LARGE = "large values", EdgeClass.SIZES
    TINY = "tiny values", EdgeClass.SIZES
    TIES = "repeated values", EdgeClass.TIES
    THRESHOLD = "at a half or a threshold", EdgeClass.TIES
    CHAIN = "chained ops", EdgeClass.GRAPHS
    UNUSED_OUTPUT = "unused output", EdgeClass.GRAPHS
    UNKNOWN_SIZE = "unknown dimensions", EdgeClass.GRAPHS
    FED_OPERAND = "fed operand", EdgeClass.GRAPHS

    def __init__(self, label: str, edge_class: EdgeClass) -> None:
        self.label = label
        self.edge_class = edge_class

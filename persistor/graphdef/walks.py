"""Walks any directed graph. Each vertex is visited once, and no depth overflows the stack."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

Vertex = TypeVar("Vertex", bound=Hashable)


def reachable(
    starts: Iterable[Vertex], neighbours: Callable[[Vertex], Iterable[Vertex]]
) -> set[Vertex]:
    """`starts`, and every vertex that they lead to."""
    return set(pre_order(starts, neighbours))


def pre_order(
    starts: Iterable[Vertex], neighbours: Callable[[Vertex], Iterable[Vertex]]
) -> Iterator[Vertex]:
    """The reachable vertices, depth first: each is yielded before its neighbours are asked for."""
    seen = set()
    pending = list(starts)[::-1]
    while pending:
        if (vertex := pending.pop()) not in seen:
            seen.add(vertex)
            yield vertex
            pending += list(neighbours(vertex))[::-1]


def post_order(
    starts: Iterable[Vertex], neighbours: Callable[[Vertex], Iterable[Vertex]]
) -> Iterator[Vertex]:
    """The reachable vertices, depth first: each after its neighbours, unless they lead back."""
    seen = set()
    path: list[Vertex] = []
    untried = [iter(starts)]
    while untried:
        for vertex in untried[-1]:
            if vertex not in seen:
                seen.add(vertex)
                path.append(vertex)
                untried.append(iter(neighbours(vertex)))
                break
        else:
            untried.pop()
            if path:
                yield path.pop()

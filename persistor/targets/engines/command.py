"""A user's program, which speaks the protocol of `--runtime cmd:`."""

from pathlib import Path

from persistor.runtimes.command.exchange import exchange
from persistor.runtimes.command.process import stop
from persistor.runtimes.command.words import parse_command
from persistor.targets.engines.protocol import Engine, Order
from persistor.tensors import Arrays


class Program(Engine):
    """Its requests name the target's file as their `graph`; without a file, that is null."""

    def __init__(self, line: str, path: Path | None, order: Order) -> None:
        self._command = parse_command(line, order.target.directory)
        self._path, self._outputs = path, order.outputs

    def run(self, feeds: Arrays) -> Arrays:
        more = None if self._path else {"graph": None}
        reply = exchange(self._command, self._path or Path(), feeds, self._outputs, more=more)
        self.notes = tuple(dict.fromkeys([*self.notes, *reply.notes]))
        return reply.arrays

    def close(self) -> None:
        stop(self._command)

"""Lets tests call functions on a simulated card, in one process that they share, since each takes seconds to start."""

import os
import pickle
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection, Pipe

from tests.simulator import native
from tests.simulator.cards import CARDS
from tests.simulator.launching import environment

_SECONDS_FOR_A_CALL = 600
# Each test has a cache of its own.
_FOLLOWED_VARIABLE = "ESPALIER_CACHE"


class FailedOnCard(Exception):
    """A call has failed in the worker. The message is its traceback there."""


class CardWorker:
    """A process that has the card `name`. It is started by the first call, and again after it has died."""

    def __init__(self, name: str):
        self.name = name
        self.card = CARDS[name]
        self._process = None
        self._connection = None

    def call(self, function, *arguments, **options):
        """Return what a function of an importable module returns there, in this process's working directory."""
        if self._process is None:
            self._start()
        self._connection.send((os.getcwd(), os.environ.get(_FOLLOWED_VARIABLE)))
        _send(self._connection, (function, arguments, options))
        try:
            if not self._connection.poll(_SECONDS_FOR_A_CALL):
                raise TimeoutError(f"the simulated {self.name} gave no answer within {_SECONDS_FOR_A_CALL} seconds.")
            result, failure = self._connection.recv()
        except BaseException:
            self.close()
            raise
        if failure is not None:
            raise FailedOnCard(failure)
        return result

    def close(self):
        """End the process, if it is running."""
        if self._process is None:
            return
        self._connection.close()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._process = None

    def _start(self):
        native.build()
        self._connection, far_end = Pipe()
        command = [sys.executable, "-X", "faulthandler", "-m", __name__, str(far_end.fileno())]
        variables = environment(self.name) | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
        self._process = subprocess.Popen(command, env=variables, pass_fds=[far_end.fileno()])
        far_end.close()


def _send(connection: Connection, value) -> None:
    """The connection's own pickler would share tensors through a server that only a child of this process can reach."""
    connection.send_bytes(pickle.dumps(value))


def _serve(connection: Connection) -> None:
    while True:
        try:
            folder, cache = connection.recv()
        except EOFError:
            return
        os.chdir(folder)
        if cache is not None:
            os.environ[_FOLLOWED_VARIABLE] = cache
        try:
            function, arguments, options = connection.recv()
            _send(connection, (function(*arguments, **options), None))
        except Exception:
            connection.send((None, traceback.format_exc()))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))

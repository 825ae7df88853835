"""A broker whose wall clock can be stepped, with libfaketime."""

from pathlib import Path

from .broker import Broker
from .protocol_pairs import CLIENTS


class SteppedBroker(Broker):
    """A broker whose wall clock differs from the real one by the offset given to `step`."""

    def __init__(self, directory):
        self._offset, self._clients = directory / "offset", []
        self.step("+0")
        (library,) = Path("/usr/lib").glob("**/faketime/libfaketimeMT.so.1")
        variables = {
            "LD_PRELOAD": library,
            "FAKETIME_TIMESTAMP_FILE": self._offset,
            "FAKETIME_NO_CACHE": 1,
            "FAKETIME_DONT_FAKE_MONOTONIC": 1,
            "FAKETIME_FORCE_MONOTONIC_FIX": 0,
        }
        super().__init__(directory, launcher=["env", *(f"{k}={v}" for k, v in variables.items())])

    def step(self, offset):
        staged = self._offset.with_suffix(".new")
        staged.write_text(offset)
        staged.rename(self._offset)

    def client(self):
        self._clients.append(CLIENTS["stomp"](self.port))
        return self._clients[-1]

    def drop_clients(self):
        for client in self._clients:
            client.drop()

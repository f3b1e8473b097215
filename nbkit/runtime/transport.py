"""Requests to engines, through ipyparallel. The only place that uses its client's private attributes."""

import json
import pickle
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ipyparallel
from traitlets.log import get_logger


class Transport(ipyparallel.Client):
    @classmethod
    def connect(cls, home: Path) -> "Transport | None":
        """None if the controller has not written its connection file yet."""
        try:
            info = json.loads((home / "security" / "ipcontroller-client.json").read_text())
        except (OSError, ValueError):
            time.sleep(0.02)
            return None
        # CURVE authenticates every connection, so the warning that messages are not signed as well is wrong here.
        logger: Any = get_logger()
        logger.addFilter(quiet := lambda record: "signing is disabled" not in str(record.msg))
        try:
            return cls(info, profile_dir=str(home), timeout=60)
        finally:
            logger.removeFilter(quiet)

    def __bool__(self) -> bool:
        return True  # a Client's length is its number of engines

    def activate(self, *args: Any, **kwargs: Any) -> None:
        """Leave `%px` to the user's own clusters."""

    def registered(self, idents: list[int]) -> bool:
        return set(idents) <= set(self.ids)

    def _address(self, ident: int) -> bytes:
        return self._engines[ident].encode()

    def request(self, ident: int, payload: bytes, limit: float, on_output: Callable[[dict], None]) -> Future:
        """Have the engine's main thread serve `payload`. The future's `.output` is done once all output is in."""
        self.history.clear()
        return self.send_apply_request(
            self._mux_stream,
            ipyparallel.Reference("serve"),
            (payload, limit),
            ident=self._address(ident),
            message_future_hook=lambda future: future.iopub_callbacks.append(on_output),
        )

    def ask_aside(self, ident: int, target: str) -> Future:
        """Call `module:function` on the engine's control thread. Read the result with `answer`."""
        return self._send(self._control_stream, "nbkit_request", {"target": target}, ident=self._address(ident))

    @staticmethod
    def answer(future: Future) -> Any:
        return pickle.loads(future.result()["buffers"][0])

    def forget(self, ident: int) -> None:
        """Or the hub lists a killed engine until its heartbeats run out."""
        request = self._send(self._query_stream, "unregistration_request", {"id": ident})
        self._futures.pop(request.msg_id)  # the hub sends no reply

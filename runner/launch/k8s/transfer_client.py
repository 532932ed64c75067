"""Reaches the volume claim through a transfer pod that mounts it, by running transfer_server there with `exec`."""

from __future__ import annotations

import contextlib
import io
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from runner.config.k8s_site import Kubernetes
from runner.errors import UsageError
from runner.launch.k8s import helper_jobs, pods
from runner.launch.k8s.api import Api
from runner.launch.k8s.errors import UnavailableError
from runner.launch.k8s.helper_jobs import HelperJob
from runner.launch.k8s.in_pod import gate, transfer_protocol

_MOUNTED_AT = "/claim"
_BUSY_S = 60.0
_CONNECT_S = 30.0
_SILENCE_S = 120.0
_FRAME = 1 << 18
_STDIN, _STDOUT = b"\x00", b"\x01"


class _Socket(io.RawIOBase):
    """The standard input and output of an `exec` websocket. The first byte of each frame names its stream."""

    def __init__(self, websocket: Any) -> None:
        self._websocket = websocket
        self._unread = memoryview(b"")
        websocket.settimeout(_SILENCE_S)

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._unread:
            if not (frame := self._websocket.recv()):
                return 0
            if frame[:1] == _STDOUT:
                self._unread = memoryview(frame)[1:]
        size = min(len(buffer), len(self._unread))
        buffer[:size] = self._unread[:size]
        self._unread = self._unread[size:]
        return size

    def write(self, data: Any) -> int:
        self._websocket.send_binary(_STDIN + bytes(data[:_FRAME]))
        return min(len(data), _FRAME)

    def close(self) -> None:
        self._websocket.shutdown()
        super().close()


class TransferClient:
    """Reads and writes files on the claim, starting the transfer pod when it is needed.

    Names are relative to the claim. Any call may be repeated after an `UnavailableError`.
    """

    def __init__(self, api: Api, site: Kubernetes, run: str, image: str, python: str) -> None:
        self._api = api
        self._site = site
        self._run = run
        self._image = image
        self._python = python
        self._busy_s = _BUSY_S * (10 if site.autoscales else 1)
        self._helper: HelperJob | None = None
        self._socket: _Socket | None = None
        self._connection: io.BufferedRWPair | None = None

    def scan(self, folders: Iterable[str]) -> transfer_protocol.Listing:
        """List the files under some folders."""
        with self._request("scan", folders) as connection:
            return dict(self._read_answer(connection))

    def put(self, files: Iterable[tuple[str, Path]]) -> None:
        """Upload each local path under the name paired with it."""
        with self._request("take", ()) as connection:
            transfer_protocol.send(connection, files)
            self._read_answer(connection)

    def get(self, names: Iterable[str], receive: Callable[[transfer_protocol.IncomingFile], None]) -> None:
        """Download files, and call `receive` with each."""
        with self._request("send", names) as connection:
            for incoming in transfer_protocol.incoming_files(connection):
                receive(incoming)

    def redact(self, folders: Iterable[str]) -> None:
        """Mask the values of site.k8s.secrets in the folders' logs. Only the cluster knows those values."""
        with self._request("redact", folders) as connection:
            self._read_answer(connection)

    def remove(self, folder: str) -> None:
        """Delete a folder."""
        with self._request("remove", [folder]) as connection:
            self._read_answer(connection)

    def close(self) -> None:
        """Disconnect, and delete the transfer pod."""
        self._disconnect()
        if self._helper:
            self._helper.delete()
            self._helper = None

    def _read_answer(self, connection: transfer_protocol.Stream) -> Any:
        connection.flush()
        if "error" in (reply := transfer_protocol.read_message(connection)):
            raise UsageError(
                f"The claim {self._site.claim} cannot be used ({reply['error']}). It needs room, and must be writable "
                f"by site.k8s.user={self._site.user}."
            )
        return reply["answer"]

    @contextlib.contextmanager
    def _request(self, verb: str, names: Iterable[str]) -> Iterator[transfer_protocol.Stream]:
        from websocket import WebSocketException

        try:
            if self._connection is None or not self._is_alive(self._connection):
                self._connection = self._connect()
            connection = self._connection
            transfer_protocol.write_message(connection, [verb, list(names)])
            connection.flush()
            yield connection
        except (WebSocketException, EOFError, OSError) as error:
            self._disconnect()
            raise UnavailableError(f"The run's files cannot be copied ({error or type(error).__name__}).") from None
        except BaseException:  # the connection may be in the middle of a message
            self._disconnect()
            raise

    def _is_alive(self, connection: transfer_protocol.Stream) -> bool:
        """Test a connection, and drop it if it is dead. Load balancers close one that is idle."""
        from websocket import WebSocketException

        try:
            transfer_protocol.write_message(connection, ["scan", []])
            self._read_answer(connection)
        except (WebSocketException, EOFError, OSError):
            self._disconnect()
        return self._connection is not None

    def _connect(self) -> io.BufferedRWPair:
        if self._helper:
            with contextlib.suppress(UnavailableError):
                return self._exec_server(self._helper.wait_for_pod("Running", self._busy_s))
            self.close()  # it has idled out, or its node may be lost
        self._helper = HelperJob(self._api, self._site, self._run, gate.TRANSFER_ROLE)
        command = helper_jobs.with_source_unpacked(
            self._python, helper_jobs.module_command(self._python, "transfer_server")
        )
        mounts = [{"name": "claim", "mountPath": _MOUNTED_AT}]
        pod = {"volumes": [pods.claim(self._site)], "terminationGracePeriodSeconds": 0}
        self._helper.start(self._image, command, pod, {"ttlSecondsAfterFinished": 10}, volumeMounts=mounts)
        return self._exec_server(self._helper.wait_for_pod("Running", self._busy_s))

    def _exec_server(self, pod: str) -> io.BufferedRWPair:
        from kubernetes import client, stream

        command = helper_jobs.after_source_unpacked(
            helper_jobs.module_command(self._python, "transfer_server", _MOUNTED_AT, *self._site.secrets)
        )
        streams = {"stdin": True, "stdout": True, "stderr": False, "binary": True, "_preload_content": False}
        # A client of its own, since `stream` alters the one that it is given.
        call = client.CoreV1Api(client.ApiClient(self._api.client.configuration)).connect_get_namespaced_pod_exec
        outcome: list[Any] = []

        def open_exec() -> None:
            try:
                options = {"container": gate.TRANSFER_ROLE, "command": command, **streams}
                outcome.append(stream.stream(call, pod, self._api.namespace, **options))
            except client.ApiException as error:
                outcome.append(str(error.reason).partition(" -+-+- ")[0])

        thread = threading.Thread(target=open_exec, daemon=True)  # the client offers no time-out here
        thread.start()
        thread.join(_CONNECT_S)
        if not outcome or isinstance(outcome[0], str):
            raise UnavailableError(f"The transfer pod cannot be reached ({''.join(outcome) or 'timed out'}).")
        self._socket = _Socket(outcome[0].sock)
        return io.BufferedRWPair(self._socket, self._socket, _FRAME)

    def _disconnect(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = self._connection = None

"""The line to the claim: a pod that mounts it, and a porter that is started in that pod with `exec`."""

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
from runner.launch.k8s.in_pod import transfer_protocol

_MOUNTED_AT = "/claim"
_BUSY_S = 60.0
_CONNECT_S = 30.0
_SILENCE_S = 120.0
_FRAME = 1 << 18
_STDIN, _STDOUT = b"\x00", b"\x01"


class _Socket(io.RawIOBase):
    """The first byte of each frame names its stream."""

    def __init__(self, websocket: Any) -> None:
        self._websocket, self._unread = websocket, memoryview(b"")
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
        buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        return size

    def write(self, data: Any) -> int:
        self._websocket.send_binary(_STDIN + bytes(data[:_FRAME]))
        return min(len(data), _FRAME)

    def close(self) -> None:
        self._websocket.shutdown()
        super().close()


class TransferClient:
    """Names are relative to the claim. Any call may be repeated after an `UnavailableError`."""

    def __init__(self, api: Api, site: Kubernetes, run: str, image: str, python: str) -> None:
        self._api, self._site, self._run, self._image, self._python = api, site, run, image, python
        self._busy_s = _BUSY_S * (10 if site.autoscales else 1)
        self._helper: HelperJob | None = None
        self._socket: _Socket | None = None
        self._line: io.BufferedRWPair | None = None

    def scan(self, folders: Iterable[str]) -> transfer_protocol.Listing:
        with self._asking("scan", folders) as line:
            return dict(self._answer(line))

    def put(self, files: Iterable[tuple[str, Path]]) -> None:
        with self._asking("take", ()) as line:
            transfer_protocol.send(line, files)
            self._answer(line)

    def get(self, names: Iterable[str], take: Callable[[transfer_protocol.IncomingFile], None]) -> None:
        with self._asking("send", names) as line:
            for incoming in transfer_protocol.incoming_files(line):
                take(incoming)

    def redact(self, folders: Iterable[str]) -> None:
        """The values of site.k8s.secrets are known only in the cluster."""
        with self._asking("blot", folders) as line:
            self._answer(line)

    def remove(self, folder: str) -> None:
        with self._asking("remove", [folder]) as line:
            self._answer(line)

    def dismiss(self) -> None:
        self._hang_up()
        if self._helper:
            self._helper.end()
            self._helper = None

    def _answer(self, line: transfer_protocol.Stream) -> Any:
        line.flush()
        if "error" in (told := transfer_protocol.read_message(line)):
            raise UsageError(
                f"The claim {self._site.claim} cannot be used ({told['error']}). It needs room, and must be writable "
                f"by site.k8s.user={self._site.user}."
            )
        return told["answer"]

    @contextlib.contextmanager
    def _asking(self, verb: str, names: Iterable[str]) -> Iterator[transfer_protocol.Stream]:
        from websocket import WebSocketException

        try:
            line = self._line = self._line if self._line and self._answers(self._line) else self._connect()
            transfer_protocol.write_message(line, [verb, list(names)])
            line.flush()
            yield line
        except (WebSocketException, EOFError, OSError) as error:
            self._hang_up()
            raise UnavailableError(f"The run's files cannot be carried ({error or type(error).__name__}).") from None
        except BaseException:  # the line may be in the middle of a message
            self._hang_up()
            raise

    def _answers(self, line: transfer_protocol.Stream) -> bool:
        """Load balancers close a line that is idle."""
        from websocket import WebSocketException

        try:
            transfer_protocol.write_message(line, ["scan", []])
            self._answer(line)
        except (WebSocketException, EOFError, OSError):
            self._hang_up()
        return self._line is not None

    def _connect(self) -> io.BufferedRWPair:
        if self._helper:
            with contextlib.suppress(UnavailableError):
                return self._enter(self._helper.pod_once("Running", self._busy_s))
            self.dismiss()  # it has idled out, or its node may be lost
        self._helper = HelperJob(self._api, self._site, self._run, "courier")
        command = helper_jobs.unpacking(self._python, helper_jobs.module(self._python, "transfer_server"))
        mounts = [{"name": "claim", "mountPath": _MOUNTED_AT}]
        pod = {"volumes": [pods.claim(self._site)], "terminationGracePeriodSeconds": 0}
        self._helper.start(self._image, command, pod, {"ttlSecondsAfterFinished": 10}, volumeMounts=mounts)
        return self._enter(self._helper.pod_once("Running", self._busy_s))

    def _enter(self, pod: str) -> io.BufferedRWPair:
        from kubernetes import client, stream

        command = helper_jobs.once_unpacked(
            helper_jobs.module(self._python, "transfer_server", _MOUNTED_AT, *self._site.secrets)
        )
        streams = {"stdin": True, "stdout": True, "stderr": False, "binary": True, "_preload_content": False}
        # A client of its own, since `stream` alters the one that it is given.
        call = client.CoreV1Api(client.ApiClient(self._api.client.configuration)).connect_get_namespaced_pod_exec
        outcome: list[Any] = []

        def dial() -> None:
            try:
                options = {"container": "courier", "command": command, **streams}
                outcome.append(stream.stream(call, pod, self._api.namespace, **options))
            except client.ApiException as error:
                outcome.append(str(error.reason).partition(" -+-+- ")[0])

        dialling = threading.Thread(target=dial, daemon=True)  # the client offers no time-out here
        dialling.start()
        dialling.join(_CONNECT_S)
        if not outcome or isinstance(outcome[0], str):
            raise UnavailableError(f"The courier pod cannot be reached ({''.join(outcome) or 'timed out'}).")
        self._socket = _Socket(outcome[0].sock)
        return io.BufferedRWPair(self._socket, self._socket, _FRAME)

    def _hang_up(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = self._line = None

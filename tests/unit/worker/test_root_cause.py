import signal

import pytest

from runner.protocol import exit_codes
from runner.worker.runtime.root_cause import RankExit, result_of

PEER_GONE = RankExit(0, 1, status="crash", message="RuntimeError: Connection closed by peer", failed_at=1.0)
RAISED = RankExit(1, 1, status="crash", message="KeyError: 0", failed_at=2.0)


@pytest.mark.parametrize(
    ("ends", "status", "rank"),
    [
        ([RankExit(0, 0), RankExit(1, 0)], "ok", None),
        ([PEER_GONE, RAISED], "crash", 1),  # although another node's clock puts its victim first
        ([RankExit(0, -signal.SIGABRT), RAISED], "crash", 1),
        ([PEER_GONE, RankExit(1, -signal.SIGSEGV)], "crash", 1),
        ([PEER_GONE, RankExit(1, -signal.SIGKILL)], "lost", 1),
        ([PEER_GONE, RankExit(1, -signal.SIGKILL, "peer")], "lost", 0),
        ([PEER_GONE, RankExit(1, -signal.SIGKILL, "hang")], "hang", None),
        ([RankExit(0, 1, status="crash", message="OSError: [Errno 28] No space left on device")], "lost", 0),
        ([RankExit(0, 1, status="crash", message="CUDA error: uncorrectable ECC error encountered")], "lost", 0),
        ([RankExit(0, 1, status="crash", message="CUDA out of memory. Tried to allocate 2 GiB")], "crash", 0),
        ([RankExit(0, 1, status="crash", message="Timed out waiting 1800000ms", suspended_s=4000)], "lost", None),
        ([RankExit(0, 1, status="crash", message="DistBackendError: ncclSystemError: System call failed")], "lost", 0),
        ([RankExit(0, -signal.SIGABRT, log_tail="NCCL error: ncclRemoteError: A call failed")], "lost", 0),
        ([RankExit(0, -signal.SIGABRT, log_tail="ncclRemoteError"), RankExit(1, -signal.SIGSEGV)], "crash", 1),
        ([RankExit(0, -signal.SIGABRT, log_tail="Watchdog caught collective operation timeout")], "crash", 0),
        ([RankExit(0, 1, status="crash", message="Error building extension", out_of_memory=True)], "lost", 0),
        ([RankExit(0, -signal.SIGKILL, "hang"), RankExit(1, -signal.SIGKILL, "hang", halted=True)], "lost", 1),
        ([RankExit(0, 1, status="crash", message="c++: fatal error: Killed signal terminated program cc1")], "lost", 0),
        ([RAISED, RankExit(0, exit_codes.NO_FOLDER)], "lost", 0),
    ],
)
def test_the_cause_is_blamed_and_not_its_victims(ends, status, rank):
    result = result_of("token", ends)
    assert result.status == status
    assert result.rank == rank


def test_native_frames_do_not_crowd_out_the_reason_of_an_abort():
    frames = "".join(f"frame #{number}: <unknown function> + 0x1f (0x7f in libc10.so)\n" for number in range(30))
    aborted = RankExit(0, -signal.SIGABRT, stack="the stack", log_tail=f"  what():  Watchdog timed out\n{frames}\n")
    assert result_of("token", [aborted]).traceback == "The rank's log ends:\n  what():  Watchdog timed out\n\nthe stack"

import signal

import pytest

from runner.worker.processes import exits
from runner.worker.processes.blame import RankEnd, blame

PEER_GONE = RankEnd(0, 1, status="crash", message="RuntimeError: Connection closed by peer", failed_at=1.0)
RAISED = RankEnd(1, 1, status="crash", message="KeyError: 0", failed_at=2.0)


@pytest.mark.parametrize(
    ("ends", "status", "rank"),
    [
        ([RankEnd(0, 0), RankEnd(1, 0)], "ok", None),
        ([PEER_GONE, RAISED], "crash", 1),  # although another node's clock puts its victim first
        ([RankEnd(0, -signal.SIGABRT), RAISED], "crash", 1),
        ([PEER_GONE, RankEnd(1, -signal.SIGSEGV)], "crash", 1),
        ([PEER_GONE, RankEnd(1, -signal.SIGKILL)], "lost", 1),
        ([PEER_GONE, RankEnd(1, -signal.SIGKILL, "peer")], "lost", 0),
        ([PEER_GONE, RankEnd(1, -signal.SIGKILL, "hang")], "hang", None),
        ([RankEnd(0, 1, status="crash", message="OSError: [Errno 28] No space left on device")], "lost", 0),
        ([RankEnd(0, 1, status="crash", message="CUDA error: uncorrectable ECC error encountered")], "lost", 0),
        ([RankEnd(0, 1, status="crash", message="CUDA out of memory. Tried to allocate 2 GiB")], "crash", 0),
        ([RankEnd(0, 1, status="crash", message="Timed out waiting 1800000ms", paused_s=4000)], "lost", None),
        ([RankEnd(0, 1, status="crash", message="DistBackendError: ncclSystemError: System call failed")], "lost", 0),
        ([RankEnd(0, -signal.SIGABRT, last_words="NCCL error: ncclRemoteError: A call failed")], "lost", 0),
        ([RankEnd(0, -signal.SIGABRT, last_words="ncclRemoteError"), RankEnd(1, -signal.SIGSEGV)], "crash", 1),
        ([RankEnd(0, -signal.SIGABRT, last_words="Watchdog caught collective operation timeout")], "crash", 0),
        ([RankEnd(0, 1, status="crash", message="Error building extension", out_of_memory=True)], "lost", 0),
        ([RankEnd(0, -signal.SIGKILL, "hang"), RankEnd(1, -signal.SIGKILL, "hang", halted=True)], "lost", 1),
        ([RankEnd(0, 1, status="crash", message="c++: fatal error: Killed signal terminated program cc1")], "lost", 0),
        ([RAISED, RankEnd(0, exits.NO_FOLDER)], "lost", 0),
    ],
)
def test_the_cause_is_blamed_and_not_its_victims(ends, status, rank):
    result = blame("token", ends)
    assert (result.status, result.rank) == (status, rank)


def test_native_frames_do_not_crowd_out_the_reason_of_an_abort():
    frames = "".join(f"frame #{number}: <unknown function> + 0x1f (0x7f in libc10.so)\n" for number in range(30))
    aborted = RankEnd(0, -signal.SIGABRT, stack="the stack", last_words=f"  what():  Watchdog timed out\n{frames}\n")
    assert blame("token", [aborted]).traceback == "The rank's log ends:\n  what():  Watchdog timed out\n\nthe stack"

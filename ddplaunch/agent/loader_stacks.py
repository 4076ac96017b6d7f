"""Continue the stack of a rank that waits for its DataLoader with that of the stuck worker."""

from ddplaunch.base.processes import live_descendants
from ddplaunch.base.threads import in_thread
from ddplaunch.comms import control, protocol
from ddplaunch.comms.protocol import RankStack
from ddplaunch.comms.stacks import WORKER_LOOP, is_ours

_PATIENCE_S = 0.1


async def with_worker(stack: RankStack, pid: int | None) -> RankStack:
    files = [frame[0] for frame in stack.frames]
    if not pid or not any(file.endswith("/utils/data/dataloader.py") for file in files):
        return stack
    return stack._replace(frames=[*stack.frames, *await in_thread(lambda: _busy_worker(pid))])


def _busy_worker(rank_pid: int) -> protocol.Frames:
    for process in live_descendants(rank_pid):
        answer = control.ask(control.worker_socket(process.pid), protocol.WantStack(0), _PATIENCE_S)
        frames = answer.frames if isinstance(answer, RankStack) else []
        # A forked worker's stack begins with its parent's.
        starts = [
            n
            for n, (file, _, name) in enumerate(frames)
            if name == WORKER_LOOP and not is_ours(file)
        ]
        if starts and (own := frames[starts[-1] :])[1:] and "/multiprocessing/" not in own[1][0]:
            return own
    return []

"""The watch thread reads torch's records while the script adds to them, and must do no harm."""

import shutil

import pytest
from support.processes import ddplaunch, run, succeeded, write

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs c++")

# Holds the main thread where a busy machine may: a std::map has a new key, but no value for it yet.
PAUSE_AFTER_INSERTION = """
    #include <dlfcn.h>
    #include <unistd.h>
    #define NAME "_ZSt29_Rb_tree_insert_and_rebalancebPSt18_Rb_tree_node_baseS0_RS_"
    extern "C" { int pauses, paused; }
    void insert(bool, void *, void *, void *) asm(NAME);
    void insert(bool left, void *node, void *parent, void *header) {
        static auto real = (decltype(&insert))dlsym(dlopen("libstdc++.so.6", RTLD_NOW), NAME);
        real(left, node, parent, header);
        if (pauses && gettid() == getpid()) paused++, usleep(500000);
    }
"""
FIRST_COLLECTIVES = """
    import ctypes, torch, torch.distributed as dist
    from torch.distributed import _functional_collectives as functional
    pauses, paused = (ctypes.c_int.in_dll(ctypes.CDLL(None), name) for name in ("pauses", "paused"))
    x, layer = torch.ones(1), torch.nn.Linear(1, 1)
    ways = {
        "plain": lambda group: dist.all_reduce(x, group=group),
        "ddp": lambda group: torch.nn.parallel.DistributedDataParallel(layer, process_group=group),
        "functional": lambda group: functional.all_reduce(x, "sum", group).tolist(),
    }
    for way, sends in [("plain", 0), ("ddp", 0), ("functional", 0), ("plain", 2), ("ddp", 2)]:
        group = dist.new_group()
        for _ in range(sends):
            dist.recv(x, 0, group) if dist.get_rank() else dist.send(x, 1, group)
        pauses.value, paused.value = 1, 0
        ways[way](group)
        pauses.value = 0
        assert paused.value, way
"""


def test_rank_that_is_held_up_in_a_groups_first_collective_lives(tmp_path):
    library = tmp_path / "pause.so"
    succeeded(run("c++", "-shared", "-fPIC", "-o", library, write("p.cpp", PAUSE_AFTER_INSERTION)))
    script = write("t.py", FIRST_COLLECTIVES)
    succeeded(ddplaunch("--nproc-per-node=2", script, env={"LD_PRELOAD": library}))

"""--numa-binding: the plan on the layouts of eight-GPU nodes, and the pinning on this machine."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.processes import ddplaunch, run, succeeded, write

from ddplaunch.base.options import read_options
from ddplaunch.base.ranges import compress_numbers
from ddplaunch.detect.machine import Gpus, Machine
from ddplaunch.detect.topology import Cpu, Topology, read_topology
from ddplaunch.plan.cpu_binding import plan_bindings
from ddplaunch.plan.devices import plan_devices
from ddplaunch.plan.shape import Launch
from ddplaunch.schedulers.interface import Allocation

pytestmark = pytest.mark.local

MODES = ("node", "socket", "exclusive", "core-complex")
# Cores, NUMA nodes, cores to a cache, and each GPU's node, as lscpu and `nvidia-smi topo -m` have
# recorded them on public trackers. All have two sockets, and two threads to a core.
EPYC = 128, 8, 4, (3, 3, 1, 1, 7, 7, 5, 5)  # a DGX A100
XEON = 112, 2, 56, (0, 0, 0, 0, 1, 1, 1, 1)  # github.com/NVIDIA/go-gpuallocator/issues/17
PCIE = 56, 2, 28, (0, 0, 0, 0, 1, 1, 1, 1)  # github.com/rapidsai/dask-cuda/issues/1381
ALL = "0,1,2,3,4,5,6,7"


def lay_out(root, cores, nodes, to_a_cache, gpu_nodes):
    """The files by which Linux and NVIDIA's driver describe such a machine."""

    def with_siblings(first, count):
        return f"{first}-{first + count - 1},{first + cores}-{first + cores + count - 1}\n"

    system = root / "sys/devices/system"
    for node in range(nodes):
        write(
            system / f"node/node{node}/cpulist",
            with_siblings(node * cores // nodes, cores // nodes),
        )
    write(system / f"node/node{nodes}/cpulist", "\n")  # memory alone
    for number in range(2 * cores):
        cpu, core = system / f"cpu/cpu{number}", number % cores
        write(cpu / "topology/physical_package_id", f"{2 * core // cores}\n")
        for name in ("topology/thread_siblings_list", "cache/index0/shared_cpu_list"):
            write(cpu / name, f"{core},{core + cores}\n")
        write(
            cpu / "cache/index3/shared_cpu_list",
            with_siblings(core - core % to_a_cache, to_a_cache),
        )
    for gpu, node in enumerate(gpu_nodes):
        bus, minor = f"0000:{0x1A + 0x10 * gpu:02x}:00.0", gpu ^ 2  # minors are in another order
        text = f"Model: \t\t NVIDIA\nGPU UUID: \t GPU-{gpu}abc-def\nDevice Minor: \t {minor}\n"
        write(root / f"proc/driver/nvidia/gpus/{bus}/information", text)
        write(root / f"sys/bus/pci/devices/{bus}/numa_node", f"{node}\n")
        write(root / f"dev/nvidia{minor}", "")
    return root


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    return {each: lay_out(tmp_path_factory.mktemp("root"), *each) for each in (EPYC, XEON, PCIE)}


def planned(root, mode, visible, mask, variable="CUDA_VISIBLE_DEVICES", env=None, **flags):
    gpus = Gpus(tuple(visible.split(",")), variable)
    topology = read_topology(gpus, env or {}, set(mask), str(root))
    options = read_options({"numa-binding": mode, **flags}, {})
    machine = Machine("gpu08", len(mask), None, gpus)
    local = plan_devices(Launch("local", "", Allocation()), options.placement, machine, topology)
    return [compress_numbers(device.cpus) for device in local.devices], local.warning


@pytest.mark.parametrize(
    ("layout", "pairs"),
    [
        (EPYC, ["48-63,176-191", "16-31,144-159", "112-127,240-255", "80-95,208-223"]),
        (XEON, ["0-55,112-167", "0-55,112-167", "56-111,168-223", "56-111,168-223"]),
    ],
)
def test_node_gives_each_gpu_the_cpu_affinity_that_nvidia_smi_recorded(roots, layout, pairs):
    cpus, _ = planned(roots[layout], "node", ALL, range(2 * layout[0]))
    assert cpus[::2] == cpus[1::2] == pairs


def test_recorded_job_with_eight_gpus_and_a_part_of_one_socket(roots):
    """`srun --gpus=8 -c32`, where nvidia-smi left the affinity of the last four GPUs empty."""
    mask = [*range(16), *range(56, 72)]
    assert planned(roots[PCIE], "node", "0,1,2,3", mask) == (["0-15,56-71"] * 4, None)
    cpus, warning = planned(roots[PCIE], "exclusive", ALL, mask)
    assert cpus == [f"{n}-{n + 1},{n + 56}-{n + 57}" for n in range(0, 16, 2)]
    assert "no CPU next to the GPU" in warning


@pytest.mark.parametrize(
    ("layout", "mode", "first", "second", "last"),
    [
        (EPYC, "node", "48-63,176-191", "48-63,176-191", "80-95,208-223"),
        (EPYC, "socket", "0-63,128-191", "0-63,128-191", "64-127,192-255"),
        (EPYC, "exclusive", "48-55,176-183", "56-63,184-191", "88-95,216-223"),
        (EPYC, "core-complex", "48-51,176-179", "52-55,180-183", "84-87,212-215"),
        (XEON, "node", "0-55,112-167", "0-55,112-167", "56-111,168-223"),
        (XEON, "exclusive", "0-13,112-125", "14-27,126-139", "98-111,210-223"),
        (XEON, "core-complex", "0-55,112-167", "0-55,112-167", "56-111,168-223"),
    ],
)
def test_whole_node(roots, layout, mode, first, second, last):
    cpus, warning = planned(roots[layout], mode, ALL, range(2 * layout[0]))
    assert (len(cpus), cpus[0], cpus[1], cpus[7], warning) == (8, first, second, last, None)


@pytest.mark.parametrize(
    ("visible", "flags", "cpus", "warning"),
    [
        ("3,4", {}, ["52-55", "56-59"], None),
        ("GPU-4abc,GPU-3abc-def", {}, ["56-59", "52-55"], None),
        ("3,4", {"devices": "1,1,0"}, ["56-57", "58-59", "52-55"], None),
        ("3,4", {"devices": "0,cpu"}, ["52-55", "56-59"], None),
        ("3,MIG-7f", {}, ["52-55", ""], "local rank 1 is not bound"),
    ],
)
def test_part_of_a_node(roots, visible, flags, cpus, warning):
    found, said = planned(roots[XEON], "exclusive", visible, range(52, 60), **flags)
    assert found == cpus
    assert warning in said if warning else said is None


def test_gpu_with_none_of_the_jobs_cpus_next_to_it_gets_those_of_its_socket(roots):
    cpus, warning = planned(roots[EPYC], "node", "0,4", [*range(4), *range(64, 68)])
    assert cpus == ["0-3", "64-67"]
    assert "no CPU next to the GPU" in warning


def test_gpus_that_a_device_cgroup_leaves_are_counted_from_0(tmp_path):
    lay_out(tmp_path, 4, 2, 2, XEON[3])
    for gpu in (0, 1, 2, 5, 6, 7):
        Path(f"dev/nvidia{gpu ^ 2}").unlink()
    assert planned(tmp_path, "node", "0,1", range(4)) == (["0-1", "2-3"], None)


def test_amds_gpus_are_filtered_twice(tmp_path):
    lay_out(tmp_path, 4, 2, 2, ())
    write("dev/kfd", "")
    for gpu, node in enumerate((0, 0, 1)):
        minor = 128 + gpu
        write(
            f"sys/class/kfd/kfd/topology/nodes/{8 + gpu}/properties", f"drm_render_minor {minor}\n"
        )
        write(f"sys/class/drm/renderD{minor}/device/numa_node", f"{node}\n")
        write(f"dev/dri/renderD{minor}", "")
    env = {"ROCR_VISIBLE_DEVICES": "1,2"}
    assert planned(tmp_path, "node", "1,0", range(4), "HIP_VISIBLE_DEVICES", env)[0] == [
        "2-3",
        "0-1",
    ]


@given(
    st.sampled_from(MODES),
    st.sets(st.integers(0, 31), min_size=1),
    st.lists(st.sampled_from([(), (0,), (1,), (2,), (3,)]), min_size=1, max_size=9),
)
def test_every_rank_gets_cpus_of_the_job_and_next_to_its_gpu_if_there_are_any(mode, mask, gpus):
    cpus = [Cpu(n, n % 16 // 4, n % 16, n % 16 // 2) for n in sorted(mask)]
    topology = Topology(cpus, {0: 0, 1: 0, 2: 1, 3: 1}, range(4))
    chosen, warning = plan_bindings(mode, topology, gpus)
    for own, gpu in zip(chosen, gpus, strict=True):
        near = {cpu.number for cpu in cpus if cpu.node in gpu}
        assert own and set(own) <= mask
        assert not near or (near <= set(own) if mode in MODES[:2] else set(own) <= near)
        assert near or not gpu or warning
    if mode == "exclusive" and not warning:
        assert sum(map(len, chosen)) == len(set().union(*chosen))


SHOW = """
    import os, torch
    torch.ones(1 << 20).sum()
    masks = {tuple(sorted(os.sched_getaffinity(int(t)))) for t in os.listdir("/proc/self/task")}
    print(os.environ["RANK"], *(",".join(map(str, mask)) for mask in masks))
"""
TWO_CPUS = [str(cpu) for cpu in sorted(os.sched_getaffinity(0))[:2]]
TORCHRUN = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
EXCLUSIVE = ["--nproc-per-node=2", "--numa-binding=exclusive"]


@pytest.mark.full
@pytest.mark.skipif(len(TWO_CPUS) < 2, reason="there is one CPU")
@pytest.mark.parametrize(
    ("launch", "env"),
    [
        (["ddplaunch", *EXCLUSIVE, "t.py"], {}),
        (["ddplaunch", *EXCLUSIVE, "--no-python", "sh", "show.sh"], {}),
        ([*TORCHRUN, "-m", "ddplaunch", EXCLUSIVE[1], "t.py"], {}),
    ],
    ids=["forked", "program", "under-torchrun"],
)
def test_real_ranks_and_all_their_threads_are_pinned(launch, env):
    write("t.py", SHOW)
    write("show.sh", "echo $RANK $(grep Cpus_allowed_list /proc/self/status | cut -f2)")
    result = succeeded(run("taskset", "-c", ",".join(TWO_CPUS), *launch, env=env))
    assert sorted(result.out.splitlines()) == [f"{n} {cpu}" for n, cpu in enumerate(TWO_CPUS)]


def test_inductor_counts_only_the_cpus_that_a_rank_is_bound_to():
    script = write("t.py", "import torch._inductor.config as config; print(config.compile_threads)")
    result = succeeded(run("taskset", "-c", ",".join(TWO_CPUS), "ddplaunch", *EXCLUSIVE, script))
    assert result.out.split() == ["1"] * 2


def test_dry_run_shows_the_cpus_and_a_mask_of_one_is_shared_with_a_warning():
    line = ["taskset", "-c", TWO_CPUS[0], "ddplaunch", *EXCLUSIVE]
    plan = json.loads(succeeded(run(*line, "--dry-run", "--json", "--no-python", "true")).out)
    assert plan["cpus"]["value"] == TWO_CPUS[:1] * 2
    assert "2 ranks share" in succeeded(run(*line, "--no-python", "true")).err
    assert "cpus" not in json.loads(ddplaunch("--dry-run", "--json", "--no-python", "true").out)

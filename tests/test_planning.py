"""Tables and properties for the parsers and the layout rules."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.processes import ROOT, write

from ddplaunch.base import ranges, wire
from ddplaunch.base.errors import LaunchError, UsageError
from ddplaunch.base.options import OPTIONS, read_options
from ddplaunch.comms import framing
from ddplaunch.detect.interfaces import read_interfaces
from ddplaunch.detect.machine import Gpus, Grant, Machine, amd_files, read_gpus
from ddplaunch.plan.assign import plan_ranks
from ddplaunch.plan.devices import plan_devices
from ddplaunch.plan.members import Member
from ddplaunch.plan.prepare import node_environment
from ddplaunch.plan.shape import Launch, port_sequence
from ddplaunch.report.result import RunResult
from ddplaunch.schedulers.interface import Allocation
from ddplaunch.schedulers.slurm.srun_line import count_gpus

pytestmark = pytest.mark.unit

NODE_LISTS = (ROOT / "tests/cases/node-lists.tsv").read_text().splitlines()[1:]
TOO_MANY = ["n[1-60000],m[1-60000]", "n[1-400]x[1-400]", "n[" + "1-99999," * 5000 + "1]"]


@pytest.mark.parametrize(
    ("text", "hosts"),
    [*(line.split("\t") for line in NODE_LISTS), *((text, "(error)") for text in ["", *TOO_MANY])],
    ids=lambda value: value[:24],
)
def test_node_lists(text, hosts):
    if hosts == "(error)":
        with pytest.raises(ValueError, match="a node list such as"):
            ranges.expand_hosts(text)
    else:
        assert ranges.expand_hosts(text) == tuple(hosts.split())


@given(st.sets(st.from_regex(r"[a-c]{1,2}[0-9]{1,3}", fullmatch=True), min_size=1))
def test_compressed_hosts_expand_to_the_same(hosts):
    assert set(ranges.expand_hosts(ranges.compress_hosts(hosts))) == hosts


@given(st.lists(st.integers(0, 4), min_size=1))
def test_compressed_counts_expand_to_the_same(counts):
    assert ranges.expand_counts(ranges.compress_counts(counts)) == tuple(counts)


@given(
    st.text("n019[],-x()", max_size=14),
    st.sampled_from([ranges.expand_hosts, ranges.expand_counts]),
)
def test_any_list_is_expanded_or_refused_in_our_words(text, expand):
    try:
        assert 0 < len(expand(text)) <= ranges.MAX_NODES
    except ValueError as expected:
        assert "such as" in str(expected)


@pytest.mark.parametrize("name", OPTIONS)
@given(st.text("019-:,.=[] cpumh'²", max_size=8))
def test_any_option_value_is_taken_or_refused_by_name(name, text):
    try:
        read_options({name: text}, {})
    except UsageError as error:
        assert str(error).startswith(f"--{name}=")
        assert "invalid literal" not in str(error)


def test_flag_beats_our_variable_which_beats_torchruns():
    env = {"DDPLAUNCH_MAX_RESTARTS": "2", "PET_MAX_RESTARTS": "3"}
    assert read_options({"max-restarts": "1"}, env).recovery.max_restarts == 1
    assert read_options({}, env).recovery.max_restarts == 2
    assert read_options({}, {"PET_MAX_RESTARTS": "3"}).recovery.max_restarts == 3
    assert read_options({"start": "fork"}, {"PET_START_METHOD": "spawn"}).startup.start == "fork"


@pytest.mark.parametrize(
    ("gres", "count"),
    [
        ("gpu:4", 4),
        ("gpu:a100:4,gpu:v100:0,nic:2", 4),
        ("(null)", 0),
        ("gpu:1g.5gb:2(IDX:0,2),gpu:3", 5),
        ("gpumem:9", 0),
    ],
)
def test_gpus_in_job_gres(gres, count):
    assert count_gpus(gres) == count


@pytest.mark.parametrize(
    ("env", "nvidia", "amd", "visible", "variable"),
    [
        ({}, 2, 0, "0 1", None),
        ({"CUDA": ""}, 2, 0, "", "CUDA"),
        ({"CUDA": "NoDevFiles"}, 2, 0, "", "CUDA"),
        ({"CUDA": "3, 1,-1,2"}, 4, 0, "3 1", "CUDA"),
        ({"CUDA": "GPU-8f,MIG-GPU-8f/1/0"}, 1, 0, "GPU-8f MIG-GPU-8f/1/0", "CUDA"),
        ({"ROCR": "1"}, 2, 0, "0 1", None),
        ({"ROCR": "4,5"}, 0, 8, "4 5", "ROCR"),
        ({"ROCR": "4,5", "HIP": "1", "CUDA": "0,1"}, 0, 8, "1", "HIP"),
        ({"ROCR": "4", "CUDA": "0,1"}, 0, 8, "0", "CUDA"),
        ({"ROCR": "1", "CUDA": "1"}, 0, 8, "", "CUDA"),
    ],
)
def test_visible_gpus(env, nvidia, amd, visible, variable):
    gpus = read_gpus(
        {f"{name}_VISIBLE_DEVICES": text for name, text in env.items()}, Grant(), nvidia, amd
    )
    assert gpus.visible == tuple(visible.split())
    assert gpus.variable == (variable and f"{variable}_VISIBLE_DEVICES")


def test_two_masks_that_leave_no_gpu_are_named():
    gpus = read_gpus({"ROCR_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "1"}, Grant(), 0, 8)
    with pytest.raises(LaunchError, match=r"ROCR_VISIBLE_DEVICES=1 and CUDA.* leave no GPU"):
        plan_devices(
            Launch("local", "", Allocation()),
            read_options({}, {}).placement,
            Machine("a", 8, 8, gpus),
        )


def test_unbound_tasks_on_an_unconfined_node_take_only_the_jobs_gpus():
    gpus = read_gpus({}, Grant(gpus=2, gpus_per_task=1, unlisted_gpus=("5", "6")), 8, 0)
    launch = Launch("task", "", Allocation(), whole_node=False, local_rank=1, local_world_size=2)
    (device,) = plan_devices(
        launch, read_options({}, {}).placement, Machine("a", 8, 8, gpus)
    ).devices
    assert (device.gpu, device.narrowed) == (1, ("CUDA_VISIBLE_DEVICES", "5,6"))


def test_mi300s_spare_render_nodes_are_no_gpus(tmp_path):
    for name in ("dev/kfd", *(f"dev/dri/renderD{minor}" for minor in range(128, 144))):
        write(name, "")
    for node, minor in enumerate((0, 128, 136, 144)):  # a CPU, two of ours, and another job's
        write(f"sys/class/kfd/kfd/topology/nodes/{node}/properties", f"drm_render_minor {minor}\n")
    assert len(amd_files(str(tmp_path))) == 2


def test_interfaces_are_read_when_one_driver_refuses_ethtool(monkeypatch):
    def refuse():
        raise OSError(16, "Device or resource busy")

    monkeypatch.setattr("psutil.net_if_stats", refuse)
    assert ("lo", True) in [(each.name, each.running) for each in read_interfaces()]


def local_ranks_of(flags, gpus, cpus=8, **launch):
    machine = Machine("a", cpus, None, Gpus(tuple(map(str, range(gpus))), "ROCR_VISIBLE_DEVICES"))
    return plan_devices(
        Launch("local", "", Allocation(), **launch), read_options(flags, {}).placement, machine
    )


@pytest.mark.parametrize(
    ("flags", "gpus", "job_tasks", "devices", "threads"),
    [
        ({}, 0, 0, [None], 8),
        ({}, 3, 0, [0, 1, 2], 1),
        ({}, 4, 2, [0, 1], 1),
        ({"nproc-per-node": "1"}, 4, 2, [0], 1),
        ({"device": "cpu"}, 4, 0, [None] * 4, 2),
        ({"nproc-per-node": "auto"}, 0, 0, [None] * 8, 1),
        ({"nproc-per-node": "cpu"}, 2, 0, [None] * 8, 1),
        ({"devices": "0,0,1,cpu"}, 2, 0, [0, 0, 0, None], 1),
        ({"virtual-local-rank": "1"}, 2, 0, [0, 0], 1),
    ],
)
def test_ranks_devices_and_threads_on_a_node(flags, gpus, job_tasks, devices, threads):
    local = local_ranks_of(flags, gpus, job_tasks=job_tasks)
    assert ([device.gpu for device in local.devices], local.threads) == (devices, threads)


def test_only_the_variable_that_lists_the_gpus_is_narrowed():
    assert local_ranks_of({"virtual-local-rank": "1"}, 2).devices[1].narrowed == (
        "ROCR_VISIBLE_DEVICES",
        "1",
    )


def test_fewer_cpus_than_gpu_ranks_is_a_warning():
    assert "1 CPUs for 4 GPU ranks" in local_ranks_of({}, 4, cpus=1).warning
    assert local_ranks_of({}, 4, cpus=4).warning is None


def test_mpi_variables_go_only_where_an_agent_has_several_ranks():
    env, options = {"PMI_RANK": "0", "OMP_NUM_THREADS": "5"}, read_options({}, {}).logging
    assert node_environment(env, local_ranks_of({}, 1), options) == env
    assert node_environment(env, local_ranks_of({}, 2), options) == {"OMP_NUM_THREADS": "5"}


@given(st.integers(1, 9), st.integers(1, 9))
def test_no_local_rank_ever_wraps_around_the_gpus(ranks, gpus):
    if ranks > gpus:
        with pytest.raises(LaunchError, match=f"{ranks} ranks on {gpus} GPUs"):
            local_ranks_of({"nproc-per-node": str(ranks)}, gpus)
    else:
        assert (
            len(
                {
                    device.gpu
                    for device in local_ranks_of({"nproc-per-node": str(ranks)}, gpus).devices
                }
            )
            == ranks
        )


@given(st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=8), st.randoms())
def test_ranks_follow_node_ranks_whatever_the_order_of_arrival(nodes, random):
    members = [
        Member(
            f"h{n}", f"h{n}", f"t{n}", len(nodes), [None] * count, node_rank=n if claims else None
        )
        for n, (count, claims) in enumerate(nodes)
    ]
    random.shuffle(members)
    pairs = sorted(zip(plan_ranks(members), members, strict=True), key=lambda p: p[0].node_rank)
    total = sum(count for count, _ in nodes)
    assert [rank for layout, _ in pairs for rank in layout.ranks] == list(range(total))
    for node_rank, (layout, member) in enumerate(pairs):
        assert (layout.node_rank, layout.world_size) == (node_rank, total)
        assert member.node_rank in (None, node_rank)


@given(st.text(), st.integers(1, 65000), st.integers(2, 100))
def test_ports_stay_in_their_range_and_do_not_repeat(identity, low, size):
    ports = port_sequence(identity, range(low, low + size))
    assert len(set(ports)) == len(ports) > 1
    assert set(ports) <= set(range(low, low + size))
    assert max(port_sequence(identity, None)) < 32768


@given(st.lists(st.binary(max_size=2000), min_size=2, max_size=2), st.text(), st.randoms())
def test_frames_of_two_nodes_are_joined_however_srun_mixes_them(pieces, report, random):
    sent = [framing.pack(piece, framing.make_tag("m", n)) for n, piece in enumerate(pieces)]
    result = wire.decode(wire.encode(RunResult(3, error=report)))  # with lists for its tuples
    sent.append(framing.pack_result(result, framing.make_tag("m", 2)))
    queues, mixed = [text.splitlines(keepends=True) for text in sent], b""
    assert max(len(line) for queue in queues for line in queue) < 1024
    while queues := [queue for queue in queues if queue]:
        mixed += random.choice(queues).pop(0)
    assert dict(framing.Unpacker("m").feed(mixed)) == {
        0: pieces[0],
        1: pieces[1],
        2: result,
    }

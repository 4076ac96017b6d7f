"""`ddplaunch doctor` names what is wrong, in every launch shape."""

import json
import re
from pathlib import Path

import pytest
from support.gpus import ECC, standin
from support.meetings import ENDPOINT, SPARE_SLURM, run_on_hosts
from support.processes import ddplaunch, run, succeeded, write

from ddplaunch.doctor.diagnosis import diagnose, ring_rounds

pytestmark = pytest.mark.local

STEPS = ["group start", "all-reduce", "scatter", "send/recv"]
CARD = {"name": "ib0", "addresses": ["10.0.0.1"], "speed_mbps": 100_000, "infiniband": True}


def in_job(cluster, options, line, **env):
    """The report, which must be all that there is on standard output."""
    result = cluster.submit(options, f"{line} --json > report.json", ".", env).finish()
    return checked(result._replace(out=Path("report.json").read_text()))


def checked(result):
    assert result.out, result.err
    report = json.loads(result.out)
    assert report["ok"] == (result.status == 0), result
    assert "Traceback" not in result.err
    return report


def fatal(report):
    return [(each["kind"], each["hosts"]) for each in report["problems"] if each["fatal"]]


def passed(report):
    return [each["name"] for each in report["collectives"] if not each["failures"]]


def with_all_reduce(body):
    """Variables under which rank 1's all-reduce is `body`."""
    text = f"""
        import os, signal, sys, threading
        if "ddplaunch.rank.start" in sys.orig_argv:
            import torch.distributed as dist
            real = dist.all_reduce
            def faulty(values):
                {body}
            dist.all_reduce = lambda values: (faulty if dist.get_rank() == 1 else real)(values)
        """
    return {"PYTHONPATH": write("faulty/sitecustomize.py", text).parent}


def test_healthy_allocation_gets_one_table(cluster):
    result = succeeded(cluster.submit("-N2 --ntasks-per-node=2", "ddplaunch doctor", ".").finish())
    for line in (
        r"gpu08 +0-1 +none +python 3\S+, torch 2.*eth0 10G, ib0 10G.* \d+ [GM]iB .* shared",
        r"gpu09 +2-3 +none .* shared",
        r"ib0 +10.78.0.2 +works",
        r"docker0 +172.17.0.1 +several nodes have the address 172.17.0.1",
        r"gpu08 - gpu09 +\d+ us +[\d.]+ Gb/s",
        r"all ranks +gloo on ib0",
        *(f"{step} +correct" for step in STEPS),
    ):
        assert len(re.findall(f"(?m)^{line}$", result.out)) == 1, result.out
    assert result.out.endswith("No problem found.\n")


def test_tasks_of_a_step_give_one_report_which_names_a_dead_network(cluster):
    cluster.filter("gpu09", "iifname ib0 drop")
    report = in_job(cluster, "-N2 -n3 -w gpu08,gpu09", "srun ddplaunch doctor")
    assert sorted(len(node["ranks"]) for node in report["nodes"]) == [1, 2]
    assert (report["interface"], passed(report)) == ("eth0", STEPS)
    assert fatal(report) == [("network", [])]
    assert "ib0 failed its test" in report["problems"][-1]["text"]


def test_one_machine_and_variables_meant_for_the_training():
    env = {"DDPLAUNCH_REDIRECTS": 3, "DDPLAUNCH_JSON": 1, "DDPLAUNCH_INIT": "always"}
    report = checked(ddplaunch("doctor", "--nproc-per-node", 3, "--tag-output", env=env))
    assert (report["nodes"][0]["ranks"], passed(report), fatal(report)) == ([0, 1, 2], STEPS, [])


def test_under_torchrun():
    command = ["torchrun", "--standalone", "--nproc-per-node=2", "-m", "ddplaunch"]
    report = checked(run(*command, "doctor", "--json"))
    assert (report["nodes"][0]["ranks"], passed(report), fatal(report)) == ([0, 1], STEPS, [])


def test_gpus_that_torch_cannot_use_are_named_and_the_network_is_still_tested(cluster):
    report = in_job(cluster, "-N2 -w gpu08,gpu09 --gres=gpu:2", "ddplaunch doctor")
    assert fatal(report) == [("gpu", ["gpu08", "gpu09"])]
    assert report["problems"][-1]["fix"].endswith("--device cpu.")
    assert ([len(node["gpus"]) for node in report["nodes"]], passed(report)) == ([2, 2], STEPS)


@pytest.mark.parametrize("line", ["ddplaunch doctor", "srun ddplaunch doctor"])
def test_failed_rendezvous_is_a_problem_with_its_fix(cluster, line):
    cluster.filter("gpu09", *SPARE_SLURM, "tcp flags syn / syn,ack reject with tcp reset")
    (problem,) = in_job(cluster, "-N2 -w gpu08,gpu09", line)["problems"]
    assert problem["text"].startswith("no network joins all nodes")
    assert problem["fix"].endswith("--port-range.")


def test_slow_node_is_named_on_every_host(hosts):
    throttle = "tc qdisc add dev ib0 root tbf rate 8mbit burst 64k latency 1s"
    hosts.output("gpu09", *throttle.split())
    for result in run_on_hosts(hosts, 3, *ENDPOINT, "--json", command=["doctor"]):
        assert fatal(checked(result)) == [("slow link", ["gpu09"])]


@pytest.mark.full
def test_node_that_loses_large_packets_is_named(cluster):
    cluster.filter("gpu09", "iifname ib0 meta length > 1400 drop")
    report = in_job(cluster, "-N2 -w gpu08,gpu09", "ddplaunch doctor --timeout 2")
    ((_, named),) = fatal(report)
    assert "gpu09" in named
    assert "MTU" in report["problems"][-1]["fix"]


@pytest.mark.full
def test_firewall_that_admits_our_ports_but_not_gloos_is_named(hosts):
    ours = [f"tcp {end} 29400-29409 accept" for end in ("dport", "sport")]
    hosts.filter("gpu09", *ours, "meta l4proto tcp drop")
    flags = [*ENDPOINT, "--port-range", "29400-29409", "--timeout", 4, "--json"]
    report = checked(run_on_hosts(hosts, 3, *flags, command=["doctor"])[0])
    assert fatal(report) == [("broken link", ["gpu09"])]


@pytest.mark.full
@pytest.mark.parametrize(
    ("body", "kind", "text"),
    [
        ("threading.Event().wait()", "collective", "all-reduce failed on rank 1: it hung"),
        ("real(values); values[7] += 1", "collective", "on rank 1: a wrong value arrived"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "silent rank", r"rank 1 on \S+ stopped answering"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "launch", r"rank 1 on \S+ was killed by SIGKILL"),
    ],
    ids=["hangs", "miscounts", "freezes", "dies"],
)
def test_rank_with_a_faulty_all_reduce_is_named(body, kind, text):
    flags = ["--nproc-per-node", 3, "--timeout", 5, "--json"]
    report = checked(ddplaunch("doctor", *flags, env=with_all_reduce(body)))
    (problem,) = (each for each in report["problems"] if each["fatal"])
    assert problem["kind"] == kind
    assert re.search(text, problem["text"])
    assert report["nodes"]


@pytest.mark.full
def test_node_without_the_working_directory_or_shared_memory(cluster, tmp_path):
    (tmp_path / "hidden/project").mkdir(parents=True)
    hide = f"mount -t tmpfs none {tmp_path}/hidden; mount -t tmpfs -o size=64m none /dev/shm; cd /"
    wrapper = write(
        "wrapper",
        f"""
        #!/bin/sh
        [ $SLURMD_NODENAME = gpu09 ] || exec "$@"
        exec prlimit --memlock=65536 unshare --mount sh -c '{hide}; exec "$@"' - "$@"
        """,
    )
    wrapper.chmod(0o755)
    line = f"env -C hidden/project ddplaunch doctor --srun-args={wrapper}"
    report = in_job(cluster, "-N2 -w gpu08,gpu09", line)
    assert fatal(report) == [("working directory", ["gpu09"])]
    assert (report["nodes"][1]["shm_free_bytes"], report["nodes"][1]["memlock_bytes"]) == (
        pytest.approx(2**26, rel=0.01),  # Intel's OpenMP keeps a file there
        2**16,
    )
    assert "gpu09" in next(p["hosts"] for p in report["problems"] if p["kind"] == "shared memory")
    assert not list((tmp_path / "hidden/project").iterdir())


def test_dry_run_shows_the_launch():
    plan = succeeded(ddplaunch("doctor", "--dry-run", "--json", "--nproc-per-node", 2)).out
    assert json.loads(plan)["ranks_here"]["value"] == 2


def test_doctor_takes_no_script():
    result = ddplaunch("doctor", "train.py")
    assert (result.status, result.out) == (2, "")
    assert result.err.endswith("Drop 'train.py'.\n")


@pytest.mark.parametrize("count", range(1, 8))
def test_every_pair_of_neighbours_is_tested_once_and_no_node_twice_at_a_time(count):
    rounds = ring_rounds(range(count))
    ring = {tuple(sorted((n, (n + 1) % count))) for n in range(count) if count > 1}
    assert sorted(tuple(sorted(pair)) for pairs in rounds for pair in pairs) == sorted(ring)
    assert all(len({end for pair in pairs for end in pair}) == 2 * len(pairs) for pairs in rounds)


def problems_of(gigabits, **odd):
    """For a ring of GPU nodes n0, n1, ... with these rates. `odd` changes the facts of n1."""
    node = {"python": "3.12.1", "torch": "2.8.0", "interfaces": [CARD], "memlock_bytes": None}
    node |= {"shm_free_bytes": 2**36, "working_directory": "shared", "interface": "ib0"}
    node |= {"shared_triton_cache": None}
    count, gpu = len(gigabits), {"name": "H100", "error": None}
    ranks = [
        {
            "rank": n,
            "node_rank": n,
            "host": f"n{n}",
            "gpu": gpu,
            "node": node | (odd if n == 1 else {}),
        }
        for n in range(count)
    ]
    links = [
        {"hosts": [f"n{n}", f"n{(n + 1) % count}"], "bytes_per_s": rate * 1e9 / 8}
        | {"error": None, "is_ours": None}
        for n, rate in enumerate(gigabits)
    ]
    findings = {"ranks": ranks, "links": links, "folder": "/project"}
    findings |= {"networks": [], "collectives": [], "silent_ranks": [], "features_off": []}
    return [(each.kind, each.hosts, each.fatal) for each in diagnose(findings, one_command=True)]


@pytest.mark.parametrize(
    ("gigabits", "slow"),
    [
        ([90, 60, 80, 30], []),
        ([9, 9, 90, 90], ["n1"]),
        ([90, 9, 90, 90], ["n1", "n2"]),
        ([9, 9, 90, 9, 9, 90], ["n1", "n4"]),
        ([0.5, 0.5, 0.5], ["n0", "n1", "n2"]),
    ],
)
def test_blame_for_slow_links(gigabits, slow):
    assert problems_of(gigabits) == ([("slow link", slow, True)] if slow else [])


@pytest.mark.parametrize(
    ("odd", "kind"),
    [
        ({"memlock_bytes": 2**16}, "locked memory"),
        ({"working_directory": "separate"}, "working directory"),
        ({"shared_triton_cache": "/home/me/.triton/cache"}, "compile cache"),
        ({"python": "3.10.4"}, "difference"),
        ({"interfaces": [CARD | {"mtu": 9000}]}, "difference"),
    ],
)
def test_what_may_not_matter_is_a_warning(odd, kind):
    assert problems_of([90] * 3, **odd) == [(kind, ["n1"], False)]


def on_two_gpu_hosts(hosts, env):
    line = ["ddplaunch", "doctor", *ENDPOINT, "--nnodes=2", "--json"]
    started = [hosts.start(host, *line, env=env) for host in ("gpu08", "gpu09")]
    first, _ = (each.finish() for each in started)
    return checked(first)


def of_kind(report, kind):
    return [each["text"] for each in report["problems"] if each["kind"] == kind]


@pytest.mark.standin
def test_healthy_gpu_nodes_pass_through_nccl_with_every_private_name_of_torch_at_work(hosts):
    report = on_two_gpu_hosts(hosts, standin("0", kernels=True))
    assert (report["backend"], passed(report), fatal(report)) == ("nccl", STEPS, [])
    assert [link["error"] for link in report["links"]] == [None]
    assert of_kind(report, "torch") + of_kind(report, "doctor") == []


@pytest.mark.standin
def test_broken_gpu_is_named_with_cudas_error(hosts):
    report = on_two_gpu_hosts(hosts, standin("2", kernels=True, STANDIN_BROKEN="gpu09:2:214"))
    assert (fatal(report), passed(report)) == ([("gpu", ["gpu09"])], STEPS)
    assert of_kind(report, "gpu") == [f"gpu09: torch cannot use GPU 2: {ECC}."]


def test_triton_cache_on_a_network_file_system_gets_a_warning():
    # psutil reads the mounts from here.
    write("proc/self/mounts", f"/dev/sda / ext4 rw 0 0\nfiler:/home {Path.cwd()} nfs4 rw 0 0\n")
    hook = "import psutil; psutil.PROCFS_PATH = 'proc'\nfrom ddplaunch.doctor import checks\n"
    show = "print(checks.read_health('.', None)['shared_triton_cache'])"
    for cache, shown in (({}, f"{Path.cwd()}/.triton/cache"), ({"TRITON_CACHE_DIR": "/x"}, "None")):
        env = {"HOME": Path.cwd(), **cache}
        assert succeeded(run("python", "-c", hook + show, env=env)).out == f"{shown}\n"


@pytest.mark.core
def test_every_private_name_of_torch_is_at_work_on_cpus():
    report = checked(ddplaunch("doctor", "--nproc-per-node=2", "--json"))
    assert (passed(report), of_kind(report, "torch")) == (STEPS, [])


def test_newer_torch_that_lacks_private_names_launches_and_the_doctor_says_what_is_off():
    hook = """
        import sys
        if "ddplaunch.rank.start" in sys.orig_argv:
            import torch, torch.utils.data._utils.worker as worker
            torch.__version__ = torch.torch_version.TorchVersion("3.0.0")
            del worker._worker_loop, torch.distributed.ProcessGroup._get_sequence_number_for_group
    """
    env = {"PYTHONPATH": write("newer/sitecustomize.py", hook).parent}
    report = checked(succeeded(ddplaunch("doctor", "--nproc-per-node=2", "--json", env=env)))
    assert passed(report) == STEPS
    newer, counts, workers = of_kind(report, "torch")
    assert newer == "torch 3.0.0 is newer than any that ddplaunch was tested with."
    assert ("stalls and slow ranks" in counts, "DataLoader workers" in workers) == (True, True)


def test_mistake_in_the_doctors_own_code_is_not_blamed_on_a_node():
    env = with_all_reduce("real(values); raise TypeError('no such constructor')")
    report = checked(succeeded(ddplaunch("doctor", "--nproc-per-node=2", "--json", env=env)))
    (ours,) = of_kind(report, "doctor")
    assert ours.endswith("not all was checked: TypeError: no such constructor.")
    assert of_kind(report, "collective") == []

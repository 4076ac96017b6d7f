"""Clusters as sites configure them: cgroups, GPU binding, containers' hooks and pre-emption."""

import re
import subprocess
from pathlib import Path

import pytest
from support.cluster import shell
from support.meetings import TELL, launch_line, told
from support.processes import UNTIL_GO, ddplaunch, run, succeeded, wait_until, write

pytestmark = pytest.mark.local

SAY_GPU = ["--no-python", "sh", "-c", "echo gpu $RANK $LOCAL_RANK ${CUDA_VISIBLE_DEVICES-all}"]
SAVES_ON_TERM = "trap 'echo saved; exit 143' TERM; echo ready; while :; do sleep 0.1; done"


def gpus_seen(result):
    """Each rank's LOCAL_RANK and visible GPUs."""
    found = re.findall(r"(?m)^gpu (\d) (\d) (\S+)$", succeeded(result).out)
    return [(int(local_rank), visible) for _, local_rank, visible in sorted(found)]


def test_cancel_keeps_the_ranks_last_words_and_the_report(confined_cluster):
    body = shell("exec", "ddplaunch", "--no-python", "sh", "-c", f"id -un; {SAVES_ON_TERM}")
    job = confined_cluster.submit("-N2", body, ".")
    job.wait_for("ready", 2)
    confined_cluster.slurm("scancel", job.id)
    log = job.finish().out
    assert (log.count("nobody"), log.count("saved"), "exec ddplaunch" in log) == (2, 2, False)
    assert "stopped by SIGTERM from outside" in log.splitlines()[-1]


def test_ranks_get_the_jobs_cpus_and_gpus_and_no_others(confined_cluster):
    program = f"nproc; for n in 0 1; do cat {confined_cluster.folder}/nvidia$n; done"
    body = shell(
        "exec", "ddplaunch", "--no-python", "sh", "-c", f"unset OMP_NUM_THREADS; {program}"
    )
    log = confined_cluster.submit("-N1 -c1 --gres=gpu:1", body, ".").finish().out
    assert "\n1\n" in log
    assert set(re.findall(r"nvidia(\d): Operation not permitted", log)) == {"1"}


@pytest.mark.parametrize(
    ("binding", "expected"),
    [
        ("--gpus-per-task=1 --gpu-bind=none", [(n, "all") for n in range(4)]),
        ("--gpus-per-task=1", [(0, "0")] * 4),
    ],
)
def test_each_task_takes_its_own_gpu(confined_cluster, binding, expected):
    job = confined_cluster.submit(f"-N1 -n4 {binding}", shell("srun", "ddplaunch", *SAY_GPU), ".")
    assert gpus_seen(job.finish()) == expected


def test_tasks_that_are_bound_to_the_same_gpus_divide_them(cluster):
    body = shell("srun", "--gpu-bind=mask_gpu:0x3,0xc,0x3,0xc", "ddplaunch", *SAY_GPU)
    result = cluster.submit("-N1 -n4 --gres=gpu:4", body, ".").finish()
    assert gpus_seen(result) == [(0, "0,1"), (0, "2,3"), (1, "0,1"), (1, "2,3")]
    assert "backend nccl" in result.out


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        ("2,3", [(0, "6,7"), (1, "6,7")]),
        ("1,0", [(0, "5,4"), (1, "5,4")]),
        ("0,0,1", [(0, "4"), (0, "4"), (0, "5")]),
    ],
)
def test_local_rank_is_the_index_of_the_chosen_device(devices, expected):
    env = {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}
    assert gpus_seen(ddplaunch("--devices", devices, *SAY_GPU, env=env)) == expected


def test_gpus_that_slurm_gave_and_we_cannot_see_are_an_error(cluster):
    line = "srun env -u CUDA_VISIBLE_DEVICES -u ROCR_VISIBLE_DEVICES ddplaunch {} --no-python true"
    refused = cluster.submit("-N1 --gres=gpu:2", line.format(""), ".").finish()
    assert (refused.status, "the job has 2 GPUs there" in refused.out) == (1, True)
    succeeded(cluster.submit("-N1 --gres=gpu:2", line.format("--device=cpu"), ".").finish())


def test_variables_of_enroots_pytorch_hook_change_nothing(cluster):
    hook = """
        export PYTORCH_VERSION=2 RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID
        export WORLD_SIZE=$SLURM_STEP_NUM_TASKS MASTER_ADDR=gpu08 MASTER_PORT=61001
        exec "$@"
    """
    line = launch_line("--port-range=20000-20009", f"--srun-args=sh {write('hook', hook)}")
    assert len(told(cluster.submit("-w gpu08,gpu09 --gres=gpu:2", line, ".").finish())["RANK"]) == 4


def test_step_keeps_the_jobs_other_gres_and_ignores_sruns_variables(cluster):
    env = {"SLURM_EXACT": 1, "SRUN_OUTPUT": "elsewhere", "PMIX_MCA_gds": "hash"}
    program = "echo $PMIX_MCA_gds $SLURM_CPUS_ON_NODE; scontrol show step $SLURM_JOB_ID.0"
    body = shell("ddplaunch", "--no-python", "sh", "-c", program)
    log = succeeded(cluster.submit("-N1 -c4 --gres=gpu:2,nic:2", body, ".", env).finish()).out
    assert log.count("hash 4\n") == 2
    assert re.search(r"TresPerNode=\S*nic:2", log)


def test_job_that_a_rank_submits_inherits_nothing_that_we_set(cluster):
    submit = "[ $RANK = 1 ] || sbatch -N2 --wait --output=inner.log job.sh"
    write("job.sh", f"#!/bin/sh\n{shell('ddplaunch', '--no-python', 'env')}")
    succeeded(
        cluster.submit(
            "-N1 -n2", shell("ddplaunch", "--no-python", "sh", "-c", submit), "."
        ).finish()
    )
    assert "GLOO_SOCKET_IFNAME=ib0" in Path("inner.log").read_text()


def test_one_node_leaves_nccl_free_to_reach_other_hosts(hosts):
    hosts.ip("gpu08", "link delete docker0")
    assert told(hosts.run("gpu08", "ddplaunch", *TELL))["NCCL_SOCKET_IFNAME"] == ["-"]


def test_interface_with_no_carrier_is_kept_from_older_nccl(hosts):
    line = ["ddplaunch", "--nnodes=2", "--rdzv-endpoint=gpu08", *TELL]
    hosts.ip("gpu09", "link add ib1 up type veth peer name other", "addr add 10.90.0.2/24 dev ib1")
    started = [hosts.start(host, *line) for host in ("gpu08", "gpu09")]
    assert told(*(each.finish() for each in started))["NCCL_SOCKET_IFNAME"] == ["-", "=ib0"]


def test_link_local_interface_that_the_site_names_gets_a_warning(hosts):
    line = ["ddplaunch", "--nnodes=2", "--rdzv-endpoint=gpu08", *TELL]
    env = {"NCCL_SOCKET_IFNAME": "fab", "CUDA_VISIBLE_DEVICES": "0"}
    for n, host in enumerate(("gpu08", "gpu09"), 1):
        pair = ["link add fab0 up type veth peer name other", "link set other up"]
        hosts.ip(host, *pair, f"addr add 169.254.0.{n}/16 dev fab0")
    first, second = (
        each.finish() for each in [hosts.start(h, *line, env=env) for h in ("gpu08", "gpu09")]
    )
    assert told(first, second) and "fab0, which may not reach all nodes" in first.err


def test_endpoint_is_resolved_again_while_the_lead_is_sought(hosts):
    line = ["ddplaunch", "--nnodes=2", "--rdzv-endpoint=gpu08", *TELL]
    hosts.write_hosts("gpu09", gpu08="10.77.0.5")
    hosts.filter("gpu11", "tcp dport 29400 counter")
    member = hosts.start("gpu09", *line)
    wait_until(lambda: "packets 0" not in hosts.output("gpu11", "nft", "list", "ruleset"), "a call")
    hosts.write_hosts("gpu09")
    assert told(hosts.run("gpu08", *line), member.finish())["host"] == ["gpu08", "gpu09"]


def test_node_timeout_replaces_the_40_s(hosts):
    line = ["ddplaunch", "--nnodes=2", "--rdzv-endpoint=gpu08", "--node-timeout=3", "--no-python"]
    started = [
        hosts.start(h, *line, "sh", "-c", f"echo ready; {UNTIL_GO}") for h in ("gpu08", "gpu09")
    ]
    started[1].wait_for("ready")
    hosts.filter("gpu09", "iifname != lo drop")
    assert all(each.finish().err.endswith(" for 3 s\n") for each in started)


def test_leftovers_are_found_where_other_users_processes_are_hidden(confined_cluster):
    line = confined_cluster.as_user(
        "ddplaunch", "--shutdown-timeout=1", "--no-python", "sh", "-c", "sleep 600 &"
    )
    hide = 'mount -t proc -o hidepid=1 none /proc && exec "$@"'
    result = run(*confined_cluster.on("head", "sh", "-c", hide, "sh", *line))
    assert "`sleep 600` on head was killed" in succeeded(result).err


def test_lone_colon_stays_text(cluster):
    body = shell("ddplaunch", "--no-python", "echo", "a", ":", "::", "b")
    assert "\na : :: b\n" in succeeded(cluster.submit("-N1", body, ".").finish()).out


@pytest.mark.parametrize(("who", "count"), [("[ $SLURM_LOCALID = 0 ] || exit 0", 3), ("", 2)])
def test_first_task_of_each_node_may_start_it_alone(cluster, who, count):
    flags = f"--nnodes 2 --node_rank $SLURM_NODEID --nproc_per_node {count}"
    script = write("task.sh", f"{who}\nexec ddplaunch {flags} {shell(*TELL)}")
    result = cluster.submit("-N2 --ntasks-per-node=2", f"srun sh {script}", ".").finish()
    assert len(told(result)["RANK"]) == 2 * count


def test_prompt_shows_under_salloc_before_anything_is_typed(cluster):
    program = f"[ $RANK = 0 ] && printf '(Pdb)'; {UNTIL_GO}"
    line = shell("salloc", "-N2", "ddplaunch", "--no-python", "sh", write("p.sh", program))
    launch = cluster.start("head", "script", "-qec", line, "/dev/null", stdin=subprocess.PIPE)
    launch.wait_for("(Pdb)")
    write("go", "")
    succeeded(launch.finish())


@pytest.mark.parametrize(("warning", "status"), [("", "0"), ("--signal=B:USR1@10 --time=30", "1")])
def test_script_that_only_handles_term_saves_when_preempted_and_is_requeued(
    confined_cluster, warning, status
):
    cluster = confined_cluster
    body = shell(
        "exec", "ddplaunch", "--no-python", "sh", "-c", SAVES_ON_TERM.replace("143", status)
    )
    job = cluster.submit(f"-N1 -p low {warning}", body, ".")
    job.wait_for("ready")
    cluster.submit(f"-w {job.field('BatchHost')} --exclusive", "true", ".")
    wait_until(
        lambda: job.field("Restarts") == "1", lambda: job.log, deadline_s=100
    )  # in the grace
    assert "saved" in job.log and "requeueing job" in job.log

"""Under mpirun, of Open MPI and of MPICH; and under launchers that cannot be joined."""

import os
import re
import shutil

import psutil
import pytest
from support.cluster import shell
from support.processes import SCRIPTS, run, succeeded, wait_until, write
from support.ranks import WHERE, column, ranks_seen

pytestmark = pytest.mark.local

MPIRUNS = {
    "openmpi": ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"],
    "mpich": ["mpirun.mpich"],
}
each_way = pytest.mark.parametrize("runner", ["ddplaunch", "python"])


@pytest.fixture(params=MPIRUNS)
def mpirun(request):
    command = MPIRUNS[request.param]
    if not shutil.which(command[0]):
        reason = f"{command[0]} is not installed: run scripts/install-slurm"
        (pytest.fail if os.environ.get("REQUIRE_SLURM") else pytest.skip)(reason)
    return command


def across(hosts, mpirun, *slots):
    """Start from gpu08. In place of ssh, a script enters the other host's namespaces."""
    enter = f"""
        #!/bin/sh
        while [ "${{1#-}}" != "$1" ]; do shift; done
        host=$1; shift
        exec ip netns exec {hosts.name}-$host unshare --uts sh -c "hostname $host; $*"
    """
    ssh = write("enter", enter)
    ssh.chmod(0o755)
    places = ",".join(f"{host}:{count}" for host, count in zip(hosts.nodes, slots, strict=False))
    if "openmpi" in mpirun[0]:
        how = ["--mca", "plm_rsh_agent", ssh, "--mca", "oob_tcp_if_include", "eth0", "-H", places]
    else:
        how = ["-launcher", "ssh", "-launcher-exec", ssh, "-hosts", places]
    return [*mpirun, *how, "-np", sum(slots)]


@pytest.mark.full
@each_way
def test_processes_on_one_host_form_one_world(hosts, mpirun, runner):
    ranks = ranks_seen(hosts.run("gpu08", *mpirun, "-np", 2, runner, WHERE))
    assert column(ranks, "local_rank") == [0, 1]


@pytest.mark.full
@each_way
def test_processes_on_two_hosts_form_one_world(hosts, mpirun, runner):
    ranks = ranks_seen(hosts.run("gpu08", *across(hosts, mpirun, 2, 1), runner, WHERE))
    assert column(ranks, "host") == ["gpu08", "gpu08", "gpu09"]
    assert (column(ranks, "local_rank"), column(ranks, "node_rank")) == ([0, 1, 0], [0, 0, 1])


@pytest.mark.full
def test_one_process_on_each_host_runs_that_hosts_ranks_and_reports_once(hosts, mpirun):
    words = ["ddplaunch", "--nproc-per-node=2", SCRIPTS / "fault.py", "exit_3", 3]
    result = hosts.run("gpu08", *across(hosts, mpirun, 1, 1), *words)
    assert result.status == 3
    assert result.err.count("ddplaunch: failed: rank 3 on gpu09 exited with status 3") == 1


@pytest.mark.full
@each_way
@pytest.mark.parametrize("variable", ["PMI_SIZE=8", "OMPI_COMM_WORLD_SIZE=8", "PMIX_RANK=3"])
def test_launcher_that_cannot_be_joined_is_refused(runner, variable):
    script = write("t.py", "import ddplaunch; ddplaunch.init(); print('ran')")
    result = run("env", variable, runner, script)
    assert (result.status != 0, result.out) == (True, "")
    assert result.err.startswith(f"ddplaunch: error: {variable}, so a launcher has started several")


def test_standalone_lets_each_process_run_alone():
    words = ["ddplaunch", "--standalone", "--no-python", "printenv", "WORLD_SIZE"]
    assert succeeded(run("env", "PMI_SIZE=8", *words)).out == "1\n"


@pytest.mark.full
@pytest.mark.parametrize("mpirun", ["openmpi"], indirect=True)
def test_preempted_job_that_ends_in_its_grace_time_is_requeued(cluster, mpirun):
    rank = '[ "$SLURM_RESTART_COUNT" ] && exec echo again; echo "up $PPID"; exec sleep 300'
    launch = shell(*mpirun, "-np", 2, "ddplaunch", "--no-python", "sh", "-c", rank)
    job = cluster.submit("-N1 -n2 -p low", f"trap '' TERM; {launch}", ".")
    job.wait_for("up ", 2)
    cluster.submit(f"-w {job.field('BatchHost')} --exclusive", "true", ".")
    wait_until(lambda: job.field("PreemptTime") != "None", "its pre-emption")
    # To one agent alone, since mpirun would answer TERM by killing them.
    psutil.Process(int(re.search(r"up (\d+)", job.log)[1])).parent().terminate()
    assert "again" in succeeded(job.finish()).out

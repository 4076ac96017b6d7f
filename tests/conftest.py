import contextlib
import os
import uuid

import pytest
from hypothesis import settings
from support.cluster import NODES, Cluster, why_unavailable
from support.confined import ConfinedCluster, FragileCluster, open_to_user, why_not_confined
from support.network import Network
from support.processes import Running

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

CLUSTER_FIXTURES = {"cluster", "newer_cluster", "confined_cluster", "slurm", "hosts", "site"}
# Costly variants of what other tests cover. Without them the suite fits CI's time on two cores.
LONG = (
    "test_restarts_signals_and_requeues_on_two_slurm_nodes",
    "test_recipe_ends_with_the_weights_of_an_uninterrupted_run[srun",
    "test_ranks_land_where_slurm_put_them[newer_cluster",
    "test_example_resumes_after_a_requeue",
    "test_same_as_under_torchrun[positional",
    "test_term_in_the_middle_of_a_lightning_step",
    "test_example_that_loses_a_node_during_a_save_ends_with_the_same_weights[22.05",
    "test_lost_lead_is_recorded_by_another_node_and_the_job_is_requeued[22.05-]",
    "test_lost_lead_is_recorded_by_another_node_and_the_job_is_requeued[24.11---no-kill",
    "test_lead_that_is_cut_off_does_not_go_on_alone[22.05",
    "test_site_that_forbids_shrinking_is_named_and_its_requeue_takes_over[24.11",
    "test_warning_signal_requeue_and_report_cross_the_container[bwrap",
    "test_only_the_warned_array_task_is_requeued[exec srun python",
    "test_ranks_agree_on_an_id_that_is_new_for_each_run[torchrun",
    "test_job_submitted_from_a_pty_shell_is_not_taken_for_that_shell[newer_cluster",
    "test_ranks_land_where_slurm_put_them[cluster-init-heterogeneous",
    "test_function_written_for_mp_spawn_runs_on_its_devices_with_no_main_guard[spawn",
    "test_processes_on_one_host_form_one_world[openmpi-python",
    "test_accelerates_own_scripts_pass_on_two_nodes[test_sync",
    "test_installed_wheels_job_trains_on_slurm[one node",
    "test_installed_wheels_job_trains_on_slurm[many nodes",
    "test_recipe_ends_with_the_weights_of_an_uninterrupted_run[lightning",
    "test_a_week_of_experiments[from_git",
    "test_example_trains_on_two_nodes_as_one_process_does",
    "test_same_as_under_python[spawn-pool",
    "test_slurms_signal_spares_loader_workers_and_reaches_the_scripts_handler_once[-s TERM",
    "test_slurms_signal_spares_loader_workers_and_reaches_the_scripts_handler_once[-b -s USR1",
    "test_job_submitted_from_a_pty_shell_is_not_taken_for_that_shell[cluster-srun",
    "test_what_python_joins_at_exit_has_no_deadline[spawn",
    "test_term_before_the_first_should_stop_is_kept[spawn",
    "test_scatter_between_hosts_with_decoy_interfaces[order1",
    "test_job_outlives_a_cut_and_a_lost_spare_at_once_and_their_going_down[24.11",
    "test_job_is_requeued_without_the_lost_node_and_keeps_its_exclusions[22.05",
    "test_rank_with_a_faulty_all_reduce_is_named[freezes",
    "test_accelerates_own_scripts_pass_on_two_nodes[test_ops",
    "test_teardown_that_waits_for_a_peer_at_work_fails_nobody[torchrun",
    "test_processes_on_two_hosts_form_one_world[mpich-python",
)


def pytest_collection_modifyitems(items):
    for item in items:
        if CLUSTER_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.slurm)
        if item.name.startswith(LONG) and not {"LONG_TESTS", "SOAK_JOBS"} & set(os.environ):
            item.add_marker(pytest.mark.skip(reason="set LONG_TESTS=1"))


def require_cluster(release=None):
    if reason := why_unavailable(release):
        (pytest.fail if os.environ.get("REQUIRE_SLURM") else pytest.skip)(reason)


@contextlib.contextmanager
def running(network):
    try:
        network.up()
        yield network
    finally:
        network.down()


@pytest.fixture(autouse=True)
def _own_folder_and_processes(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (state := tmp_path_factory.mktemp("state")).chmod(0o777)  # a job's user may not be root
    monkeypatch.setenv("XDG_STATE_HOME", str(state))
    yield
    while Running.started:
        Running.started.pop().kill()


@pytest.fixture(scope="session")
def clusters():
    """Start each release's cluster on first use, once for each pytest worker."""
    started = {}
    with contextlib.ExitStack() as stack:

        def get(release, kind=Cluster):
            require_cluster(release)
            if (release, kind) not in started:
                started[release, kind] = stack.enter_context(running(kind(release)))
            return started[release, kind]

        yield get


@pytest.fixture
def cluster(clusters, request):
    """This machine's Slurm, or that of the Debian release named by SLURM_RELEASE."""
    if os.environ.get("SLURM_SITE") == "confined":
        yield request.getfixturevalue("confined_cluster")
        return
    cluster = clusters(os.environ.get("SLURM_RELEASE"))
    yield cluster
    cluster.reset()


@pytest.fixture
def confined_cluster(clusters, tmp_path, tmp_path_factory):
    """With SLURM_SITE=confined, this is `cluster` too."""
    if reason := why_not_confined():
        pytest.skip(reason)
    open_to_user(tmp_path, tmp_path_factory.getbasetemp())
    cluster = clusters(None, ConfinedCluster)
    yield cluster
    cluster.reset()


@pytest.fixture
def newer_cluster(clusters):
    """Slurm 24.11."""
    cluster = clusters("trixie")
    yield cluster
    cluster.reset()


@pytest.fixture
def kind_of_site():
    return FragileCluster


@pytest.fixture(params=[None, "trixie"], ids=["22.05", "24.11"])
def site(request, kind_of_site, tmp_path, tmp_path_factory):
    """A cluster of the test's own, whose nodes it may crash."""
    require_cluster(request.param)
    open_to_user(tmp_path, tmp_path_factory.getbasetemp())
    with running(kind_of_site(request.param)) as cluster:
        yield cluster


@pytest.fixture
def hosts():
    """Four fresh hosts with no Slurm, which a test may rewire as it likes."""
    require_cluster()
    with running(Network(f"t{uuid.uuid4().hex[:8]}", NODES)) as network:
        yield network

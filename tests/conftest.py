import contextlib
import os
import signal
import uuid

import pytest
from hypothesis import settings
from support.accounting import AccountedCluster
from support.cluster import NODES, Cluster, why_unavailable
from support.confined import ConfinedCluster, FragileCluster, open_to_user, why_not_confined
from support.network import Network
from support.processes import Running

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell ignores SIGINT in what it starts in the background, and our commands would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

CLUSTER_FIXTURES = {"cluster", "newer_cluster", "confined_cluster", "slurm", "hosts", "site"}
CLUSTER_FIXTURES |= {"accounted"}
# A test is in the first of these tiers that it is marked with. pyproject.toml describes them.
TIERS = ("gpu", "soak", "standin", "full", "conformance", "cluster", "local", "unit")
# The ends of the supported versions run the tests with these marks, from any tier but `soak`.
ENDS = {"oldest": ("standin", "core"), "newest": ("standin", "core", "framework")}


def pytest_addoption(parser):
    parser.addoption(
        "--tier", action="append", choices=(*TIERS, *ENDS), help="run only these tiers"
    )


def pytest_collection_modifyitems(config, items):
    wanted = config.getoption("tier") or set(TIERS) - {"soak"}
    marks = [mark for end in ENDS.keys() & wanted for mark in ENDS[end]]
    chosen, others = [], []
    for item in items:
        if CLUSTER_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.cluster)
        tier = next(filter(item.get_closest_marker, TIERS), None)
        if tier is None:
            raise pytest.UsageError(f"{item.nodeid} has no tier. Mark it with one of {TIERS}.")
        is_marked = tier not in ("gpu", "soak") and any(map(item.get_closest_marker, marks))
        (chosen if tier in wanted or is_marked else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = chosen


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


@pytest.fixture(
    params=[pytest.param(None, marks=pytest.mark.soak), "trixie"], ids=["22.05", "24.11"]
)
def site(request, kind_of_site, tmp_path, tmp_path_factory):
    """A cluster of the test's own, whose nodes it may crash."""
    require_cluster(request.param)
    open_to_user(tmp_path, tmp_path_factory.getbasetemp())
    with running(kind_of_site(request.param)) as cluster:
        yield cluster


@pytest.fixture
def accounted(tmp_path, tmp_path_factory):
    """A cluster of the test's own, with accounting, cgroups and a user who is not root."""
    require_cluster()
    open_to_user(tmp_path, tmp_path_factory.getbasetemp())
    with running(AccountedCluster()) as cluster:
        yield cluster


@pytest.fixture
def hosts():
    """Four fresh hosts with no Slurm, which a test may rewire as it likes."""
    require_cluster()
    with running(Network(f"t{uuid.uuid4().hex[:8]}", NODES)) as network:
        yield network

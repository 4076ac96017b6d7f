"""Whatever torchrun's parser and environment accept is honoured, or named as having no effect."""

import json
import os
import sys

import pytest
from support.meetings import ENDPOINT, TELL, told
from support.processes import ddplaunch, succeeded, write
from torch.distributed.run import get_args_parser

from ddplaunch.base.options import OPTIONS, Options, read_options
from ddplaunch.cli.parser import parse
from ddplaunch.cli.run import build_parser

pytestmark = pytest.mark.local

THEIRS = [a for a in get_args_parser()._actions if a.option_strings and a.dest != "help"]
ALL_FLAGS = [flag for action in THEIRS for flag in action.option_strings]
NEEDLESS = {"monitor_interval", "run_path"}  # we always do what these ask for
VALUES = {
    "rdzv_conf": "timeout=7",
    "rdzv_backend": "c10d",
    "node_rank": "0",
    "shutdown_timeout": "7",
}
SAY_SIZE = ["--no-python", "printenv", "WORLD_SIZE"]


def options_of(*words, **env):
    flags, rest = parse(build_parser(), [*words, "t.py", "--nnode"])
    assert rest == ["t.py", "--nnode"]
    return read_options(flags, env)


def values_of(options):
    return [part._replace(sources={}) for part in options[:-1]]


@pytest.mark.parametrize("action", THEIRS, ids=lambda action: action.dest)
def test_each_of_the_installed_torchruns_flags(action):
    value = (
        [] if action.nargs == 0 else [VALUES.get(action.dest, next(iter(action.choices or "1")))]
    )
    options = options_of(action.option_strings[-1], *value)
    assert options != Options() or action.dest in NEEDLESS
    for flag in action.option_strings:
        for start in (flag[:length] for length in range(min(3, len(flag)), len(flag) + 1)):
            if [each for each in ALL_FLAGS if each.startswith(start)] == [flag] or start == flag:
                assert options_of(start, *value) == options, start
    variable = f"PET_{action.dest.upper()}"
    assert values_of(options_of(**{variable: value[0] if value else "1"})) == values_of(options)
    assert options_of(**{variable: ""}) == Options()
    if value:
        assert options_of(action.option_strings[-1], "") == Options()


def test_no_flag_is_taken_for_torchruns_that_is_not():
    claimed = {name.replace("-", "_") for name, option in OPTIONS.items() if option.torchrun}
    assert {action.dest for action in THEIRS} <= claimed


@pytest.mark.parametrize(
    ("words", "env", "named"),
    [
        (
            "--nnode=1 --rdzv_conf=is_host=1,last_call_timeout=1",
            {},
            "last_call_timeout in --rdzv-conf",
        ),
        ("--rdzv_backend=c10d --node_rank=3 --rdzv_endpoint=localhost:0", {}, "--node-rank=3"),
        ("--rdzv_backend=etcd --master_port=0 --shutdown_timeout=0", {}, "--rdzv-backend=etcd"),
        ("--standalone --rdzv_endpoint=:29500", {}, "--rdzv-endpoint"),
        ("--rdzv_backend=c10d --master_addr=a:1", {}, "--master-addr"),
        ("--numa_binding=node --monitor_interval=1e-1 --logs_specs=x", {}, "--logs-specs"),
        ("", {"MASTER_ADDR": "host:29500", "WORLD_SIZE": 2}, "MASTER_ADDR"),
        (
            "",
            {"MASTER_PORT": 70000, "RANK": 5, "WORLD_SIZE": "four", "LOCAL_RANK": ""},
            "MASTER_PORT",
        ),
        ("", {"TORCHELASTIC_HEALTH_CHECK_PORT": 80}, "TORCHELASTIC_HEALTH_CHECK_PORT"),
    ],
)
def test_launch_line_that_torchrun_runs(words, env, named):
    result = succeeded(ddplaunch("--nproc=2", *words.split(), *SAY_SIZE, env=env))
    assert (result.out, f"warning: {named} has no effect" in result.err) == ("2\n2\n", True)


def test_node_rank_that_c10d_would_ignore_may_be_the_same_everywhere(hosts):
    line = ["ddplaunch", "--nnodes=2", "--node_rank=0", "--rdzv_backend=c10d", *ENDPOINT, *TELL]
    started = [hosts.start(host, *line) for host in ("gpu08", "gpu09")]
    assert told(*(each.finish() for each in started))["host"] == ["gpu08", "gpu09"]


def test_python_exec_runs_the_script():
    wrapper = write("wrapper", f'#!/bin/sh\nWRAPPED=yes exec {sys.executable} "$@"')
    wrapper.chmod(0o755)
    script = write("t.py", "import os, sys; print(os.environ['WRAPPED'], sys.argv[1:])")
    assert succeeded(ddplaunch(script, "a b", env={"PYTHON_EXEC": wrapper})).out == "yes ['a b']\n"


def test_log_prefix_template_is_honoured():
    env = {
        "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "\\1${role_name}${rank}:",
        "TMPDIR": os.getcwd(),
    }
    result = ddplaunch("--tee=3", "--role=r", "--no-python", "printf", "a\\nb\\n", env=env)
    assert result.out == "\\1r0:a\n\\1r0:b\n"


def test_dry_run_names_them_too():
    result = succeeded(ddplaunch("--dry-run", "--json", "--logs-specs=x", *SAY_SIZE))
    assert json.loads(result.out) and "--logs-specs has no effect" in result.err

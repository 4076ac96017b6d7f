"""The record of runs, the commands' names and placeholders, on a machine with no Slurm."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import history
from support.history import state_files
from support.processes import UNTIL_GO, Running, ddplaunch, succeeded, wait_until, write

from ddplaunch.base.errors import UsageError
from ddplaunch.jobs.history import records
from ddplaunch.jobs.jobfile import job_text, placeholders, sweep
from ddplaunch.schedulers.slurm.queue import exit_status

pytestmark = pytest.mark.unit

PRINTABLE = st.text(st.characters(min_codepoint=32, exclude_categories=["Cs"]), min_size=1)
NO_SLURM = {"PATH": Path(sys.executable).parent}


def runs():
    return history.runs(env=NO_SLURM)


def test_run_outside_slurm_is_shown_while_it_runs_and_after_and_its_log_is_found():
    shell = f"echo '{{name}} {{task}} {{job}}'; {UNTIL_GO}; echo last; exit 4"
    line = 'exec ddplaunch --placeholders --no-python sh -c "$0" > 100%j.log 2>&1'
    launch = Running(["sh", "-c", line, shell])
    (run,) = wait_until(runs, "its record")
    assert (run["name"], run["state"], run["cluster"]) == ("sh", "running", None)
    follower = Running(["ddplaunch", "logs", "-f", run["id"]], env=NO_SLURM)
    follower.wait_for(f"sh 0 {run['id']}\n")
    write("go", "")
    assert launch.finish().status == 4
    assert follower.finish()[:2] == (4, Path("100%j.log").read_text())
    assert re.fullmatch(r"rank 0 on \S+ exited with status 4", runs()[0]["reason"])
    assert "no batch job" in ddplaunch("resubmit", run["id"], env=NO_SLURM).err


def test_killed_run_is_neither_running_nor_completed_and_a_slip_is_no_run():
    assert ddplaunch("trian.py").status == 2
    launch = Running(["ddplaunch", "--no-python", "sh", "-c", UNTIL_GO])
    wait_until(runs, "its record")
    launch.process.send_signal(signal.SIGKILL)
    launch.finish()
    assert [run["state"] for run in runs()] == ["unknown"]


def test_state_folder_that_hangs_does_not_hold_up_a_run():
    hang = "import os, time\nos.mkdir = lambda *_: time.sleep(3600)"
    env = {"PYTHONPATH": write("site/sitecustomize.py", hang).parent}
    assert ddplaunch("--quiet", "--no-python", "echo", "ran", env=env) == (0, "ran\n", "")
    assert runs() == []


def test_launch_imports_neither_jinja_nor_yaml():
    env = {"PYTHONPROFILEIMPORTTIME": 1}
    result = succeeded(ddplaunch("--placeholders", "--no-python", "true", env=env))
    assert "ddplaunch.jobs.history.records" in result.err
    assert not re.search(r"(?m)\| +(jinja2|yaml)$", result.err)


def test_damaged_and_later_records_are_passed_over_and_new_fields_are_not():
    good = {"version": 1, "job_id": "1", "cluster": "c", "name": "a\x1b[31m\nb", "more": 1}
    texts = [json.dumps(good), "", "[]", '{"version": 1', json.dumps(good | {"version": 2})]
    texts += [json.dumps(good | wrong) for wrong in ({"tasks": 3}, {"tasks": [1]}, {"logs": [[]]})]
    texts += [json.dumps(good | {"submitted_at": 1e18}), json.dumps(good | {"tasks": ["p"]})]
    texts.append("[" * 200_000)
    write(f"{records.JobFolder.of('1', 'c').path}/launch-0.json", '{"version": 1, "task": "p"}')
    for number, text in enumerate(texts):
        write(f"{records.JobFolder.of(str(number + 1), 'c').path}/job.json", text)
    result = succeeded(ddplaunch("status", env=NO_SLURM))
    assert re.fullmatch(r"JOB .*\n1 +a  b .* unknown .*\n", result.out)
    assert len(runs()) == 1


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("logs 1_[0-999999999]", "over 1,000,000 tasks"),
        ("sbatch --array 0-999999999 --no-python true", "over 1,000,000 tasks"),
        ("sbatch --parsable --submit t.py", "Use --submit --json."),
        ("cancel 7", "Use `scancel 7`."),
    ],
)
def test_mistake_gets_a_quick_refusal_in_little_memory(line, words):
    result = Running(["prlimit", "--as=500000000", "ddplaunch", *line.split()]).finish()
    assert (result.status, words in result.err) == (2, True), result.err


def test_endless_line_of_an_arrays_log_is_passed_on_in_parts():
    job = records.JobRecord("1", "c", tasks=["0", "1"], logs=[(os.getcwd(), "%a")])
    records.JobFolder.of("1", "c").write(records.SUBMITTED, job)
    write("0", "x" * (5 << 20))
    lines = succeeded(ddplaunch("logs", "1", env=NO_SLURM)).out.splitlines()
    assert (sum(line.count("x") for line in lines), len(lines)) == (5 << 20, 3)


@given(st.dictionaries(st.sampled_from(["time", "comment", "job-name", "nodes"]), PRINTABLE))
def test_options_that_are_written_into_a_job_file_are_read_back_and_the_rest_is_kept(new):
    text = "#!/bin/sh\n\n#SBATCH -N 2 --tim=3 -H --mem 1G # why\n#SBATCH -Ja\nrun\n#SBATCH -p x"
    changed = job_text.with_options(text, new, ["hold"])
    assert job_text.found_in(changed).items() >= ({"nodes": "2", "mem": "1G"} | new).items()
    assert "hold" not in job_text.found_in(changed) and changed.endswith("\nrun\n#SBATCH -p x")


def test_records_are_bounded_and_other_runs_push_out_no_job():
    for number in range(records.MAX_JOBS):
        os.makedirs(path := records.JobFolder.of(str(number), "c").path)
        os.utime(path, (number, number))
    records.JobFolder.of("new", "c").write(records.SUBMITTED, records.JobRecord())
    for number in range(records.MAX_OTHER_RUNS + 2):
        records.JobFolder.of(str(number), "").write(records.FOUND, records.JobRecord())
    names = {path.name for path in state_files() if "@" in path.name}
    assert len(names) == records.MAX_JOBS + records.MAX_OTHER_RUNS
    assert {"1@c", "new@c"} < names and "0@c" not in names


def test_id_that_slurm_gives_out_again_starts_with_no_record():
    folder = records.JobFolder.of("7", "c")
    folder.write(f"{records.LAUNCH}-0-0", records.LaunchRecord(started_at=100.0, status=1))
    folder.drop_before(50)
    assert folder.names()
    folder.drop_before(200)
    assert not folder.names()


@pytest.mark.parametrize("script", ["status", "logs/__main__.py", "resubmit"])
def test_script_with_a_commands_name_runs_by_its_path(script):
    write(script, "import sys\nprint('mine', *sys.argv[1:])")
    env = {**NO_SLURM, "DDPLAUNCH_START": "spawn", "DDPLAUNCH_INIT": "never"}
    assert succeeded(ddplaunch(f"./{script.partition('/')[0]}", "7", env=env)).out == "mine 7\n"


def test_folder_or_script_with_a_commands_name_hides_no_command():
    write("logs/a.out", "")
    write("status", "print(1)")
    assert "no job '7'" in ddplaunch("logs", "7", env=NO_SLURM).err
    assert "no runs are recorded" in succeeded(ddplaunch("status", env=NO_SLURM)).err


@pytest.mark.parametrize(
    ("line", "first"),
    [
        ("{job}/{task}/{name}", "JOB/TASK/NAME"),
        ("runs/{lr}-{batch_size} --lr 1 --batch-size=2 --lr -3", "runs/-3-2"),
        ("dir={optim.lr}/{l} +optim.lr=1e-3 -l 2", "dir=1e-3/2"),
        ("{task}-{--task} --task cola", "TASK-cola"),
        ("{run} --run a{seed} --seed 1", "a1"),
        ('${job}${oc.env:X}{"a":{"b":1}}{loss:.2f}{}{0}{a,b}', None),
        ("{{epoch}}-{{job}}", "{epoch}-{job}"),
    ],
)
def test_placeholder_is_filled_in_and_other_braces_are_left(line, first):
    words = line.split()
    assert placeholders.fill_in(words, str.upper)[0] == (first or words[0])


@pytest.mark.parametrize("line", ["{lr}", "--lr {lr}", "{fp16} --fp16 --lr 1", "--a {b} --b {a}"])
def test_placeholder_with_no_value_is_refused(line):
    with pytest.raises(UsageError, match=r"no value for .* write \{\{"):
        placeholders.fill_in(line.split(), str)


@given(
    st.sampled_from(["lr", "--a-b", "-l", "x.y=", "+z="]),
    st.text(st.characters(exclude_characters="{")),
)
def test_swept_value_is_read_back_from_the_arguments_that_it_became(key, value):
    words = [f"{{{sweep.bare_key(key)}}}", *sweep.arguments({key: value})]
    assert placeholders.fill_in(words, str) == [value, *words[1:]]


def test_hosts_that_cannot_agree_on_the_jobs_name_are_refused():
    flags = ["--nnodes=2", "--rdzv-endpoint=localhost", "--placeholders", "--no-python"]
    result = ddplaunch(*flags, "echo", "{job}")
    assert result.status == 2 and "the same --rdzv-id" in result.err


@pytest.mark.parametrize(
    ("code", "state", "status"),
    [("768", "FAILED", 3), ("3:0", "FAILED", 3), ("9", "FAILED", 137), ("0", "TIMEOUT", 1)],
)
def test_exit_code_is_read_in_both_of_slurms_forms(code, state, status):
    assert exit_status(code, state) == status

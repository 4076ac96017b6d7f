"""The text of a job file: templates, examples, and quoting, checked by bash and shellcheck."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from job_support import directives, printed, recorded, recorder, sbatch, write
from support.processes import EXAMPLES, ROOT

from ddplaunch.cli.sbatch import main

pytestmark = pytest.mark.unit

SHAPES = {
    "one-node-many-gpus.sbatch": "--nodes 1 --gpus-per-node 4",
    "many-nodes-one-gpu.sbatch": "--nodes 4 --gpus-per-node 1",
}
AWKWARD = [
    *("two words", "it's", '"', "$(touch hit)", "`touch hit`", "$HOME", "a\\", "\\n", "*", "~/x"),
    *(
        "",
        "#",
        "%j",
        "!!",
        "{a,b}",
        "{{ x }}",
        ";",
        "naïve 中文",
        "\u2018\u201cq",
        "\u2013x",
        "\xa0",
    ),
    *("\n#SBATCH --nodes=9", "\n#PBS -l nodes=9", "\r\n", "\x01f", "\x7f", "\u2028", "-"),
]
LETTERS = st.characters(codec="utf-8", exclude_characters="\0")
TEXT = st.lists(st.sampled_from(AWKWARD) | LETTERS, max_size=4).map("".join)


@pytest.fixture(autouse=True)
def _script(_own_folder_and_processes):
    write("train.py", "")


@settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(arguments=st.lists(TEXT, max_size=4), note=TEXT, swept=TEXT, folder=TEXT)
@example(arguments=AWKWARD, note="".join(AWKWARD), swept="".join(AWKWARD), folder="$(a b)\n'")
def test_text_arrives_byte_for_byte_and_starts_no_directive(arguments, note, swept, folder):
    script = str(write(f"in {folder.replace('/', '')}/train.py", ""))
    job = {"script": script, "args": arguments, "env": {"NOTE": note}, "sweep": {"k=": [swept]}}
    write("job.yaml", yaml.safe_dump(job, default_style='"'))
    flags = ["--config", "job.yaml", "--python", recorder(), "--force", "-o", "job"]
    assert main(flags, {"XDG_CONFIG_HOME": "."}) == 0
    assert recorded("job", SLURM_ARRAY_TASK_ID="0") == (note, [script, *arguments, f"k={swept}"])
    text = Path("job").read_bytes()
    assert len(re.findall(rb"^#[A-Z]", text, re.MULTILINE)) == 6 and b"\r" not in text


def test_bytes_of_the_command_line_need_not_be_utf8():
    printed("--python", recorder(), "-o", "job", "--env=NOTE=caf\udce9", "train.py", "\udcffa")
    assert recorded("job") == ("caf\udce9", ["train.py", "\udcffa"])


def test_setup_is_shell_and_survives_an_early_warning():
    setup = ["--setup", "kill -USR1 $$", "--setup", 'export NOTE="$((6 * 7))"']
    printed("--python", recorder(), "-o", "job", *setup, "train.py")
    assert recorded("job")[0] == "42"


def test_failed_setup_ends_the_job():
    printed("--python", recorder(), "-o", "job", "--setup", "(exit 7)", "train.py")
    with pytest.raises(subprocess.CalledProcessError, match="status 7"):
        recorded("job")


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_output_passes_shellcheck():
    env = {f"V{number}": text for number, text in enumerate(AWKWARD)}
    job = {"args": AWKWARD, "env": env, "sweep": {"k": AWKWARD}, "setup": "module load cuda"}
    write("job.yaml", json.dumps(job))
    printed("--config", "job.yaml", "-o", "job", "train.py")
    files = ["job", *(EXAMPLES / name for name in SHAPES)]
    done = subprocess.run(["shellcheck", *files], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("name", SHAPES)
def test_example_is_current(name):
    line = f"{SHAPES[name]} --cpus-per-gpu 2 --time 30m --python python examples/train.py"
    text = printed(*line.split(), cwd=ROOT)
    assert (EXAMPLES / name).read_text() == text, f"ddplaunch sbatch -o examples/{name} {line}"


def test_example_job_file_is_a_sweep_of_four():
    assert "--array=0-3" in directives(printed("--config", "examples/job.yaml", cwd=ROOT))


@pytest.mark.parametrize(
    ("shape", "about"),
    [
        ("--gpus-per-node a100:2", "# One node with several GPUs"),
        ("--nodes 2-4 --gpus-per-node 1", "# Several nodes with one GPU each"),
        ("--nodes 2 --gpus-per-node 2", "# ddplaunch starts"),
        ("--nodes 2 --ntasks-per-node 4", "# ddplaunch starts"),
    ],
)
def test_shape_picks_the_template(shape, about):
    assert printed(*shape.split(), "train.py").splitlines()[1].startswith(about)


def test_own_template_extends_the_base():
    write(
        "mine.j2",
        '{% extends "base.sbatch.j2" %}{% block launch %}'
        "export NOTE={{ sbatch['job-name'] | quote }}\n{{ super() }}{% endblock %}",
    )
    printed("--template", "mine.j2", "--python", recorder(), "-J", "a $b", "-o", "job", "train.py")
    assert recorded("job") == ("a $b", ["train.py"])


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("#!/bin/bash\n{% if %}", "mine.j2, line 2"),
        ("#!/bin/bash\n{{ comand }}", "'comand' is undefined"),
        ('{% extends "bass" %}', "no built-in template bass"),
        ("exec {{ command }}", "#!/bin/bash"),
    ],
)
def test_wrong_template_gets_one_line(template, words):
    result = sbatch("--template", write("mine.j2", template), "train.py")
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert words in result.err

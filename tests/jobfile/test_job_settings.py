"""Job files, the site file and flags, as `ddplaunch sbatch` reads them."""

import re
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from job_support import CASES, directives, printed, recorded, recorder, sbatch, write
from support.processes import ddplaunch, run, succeeded

from ddplaunch.base.errors import UsageError
from ddplaunch.cli.sbatch import main
from ddplaunch.jobs.jobfile.settings import KEYS as ALL_KEYS
from ddplaunch.jobs.jobfile.settings import read_flags

pytestmark = pytest.mark.unit

HERE = {"XDG_CONFIG_HOME": "."}
ALWAYS = ["--open-mode=append", "--requeue", "--signal=B:USR1@120"]


@pytest.fixture(autouse=True)
def _script(_own_folder_and_processes):
    write("train.py", "")


def refusal(*arguments):
    result = sbatch("-o", "job.sbatch", *arguments)
    assert (result.status, result.out) == (2, ""), result.err
    assert result.err.startswith("ddplaunch: error: ") and result.err.count("\n") == 1
    assert not Path("job.sbatch").exists()
    return result.err


def test_only_what_was_asked_for_is_written_and_it_runs_this_python():
    text = printed("--nodes", "1", "--gpus-per-node=4", "train.py", "--lr", "3e-4", "--nodes", "7")
    asked = ["--job-name=train", "--nodes=1", "--gpus-per-node=4", "--output=train-%j.out"]
    assert directives(text) == asked + ALWAYS
    python, rest = text.split("\nexec ")[1].replace("\\\n  ", "").split(" ", 1)
    assert Path(python).parent == Path(sys.executable).parent
    assert rest == "-m ddplaunch train.py --lr 3e-4 --nodes 7\n"


def test_printing_from_flags_does_not_load_torch():
    imports = sbatch("train.py", env={"PYTHONPROFILEIMPORTTIME": 1}).err.split()
    assert "jinja2" in imports
    assert "torch" not in imports


def test_clean_file_gives_two_nodes_by_two_gpus():
    text = printed("--config", CASES / "clean.yaml")
    assert directives(text) == [
        *("--job-name=gpt-small", "--nodes=2", "--gpus-per-node=2", "--cpus-per-gpu=2"),
        *("--time=12:00:00", "--mem=1536M", "--partition=main", "--output=gpt-small-%j.out"),
        *ALWAYS,
    ]
    assert "\nmodule load cuda/12.4\nexport NCCL_DEBUG=WARN\n" in text
    assert text.endswith(" --tag 1.10\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_file_as_typed_equals_the_clean_one(encoding):
    typed = (CASES / "as-typed.yaml").read_text(encoding="utf-8-sig")
    Path("job.yaml").write_text("\ufeff" * (encoding == "utf-8") + typed, encoding, newline="\r\n")
    assert printed("--config", "job.yaml") == printed("--config", CASES / "clean.yaml")


def test_yaml_guesses_no_types():
    write("job.yaml", "account: 0123\npartition: no\nname: 'null'\nargs: [1.10, null, 010, ~]")
    text = printed("--config", "job.yaml", "train.py")
    assert directives(text)[:3] == ["--job-name=null", "--partition=no", "--account=0123"]
    assert text.endswith(" 1.10 null 010 $'~'\n")


def test_flags_beat_the_job_file_which_beats_the_site_file():
    write(
        "ddplaunch/site.yaml",
        "account: site\npartition: site\ntime: 1h\nmem: 8G\nsetup: echo site\n"
        "env: {A: site, B: site, C: site}\nsbatch: {qos: site, requeue: null, signal: USR1@600}",
    )
    write(
        "job.yaml",
        "version: 1\npartition: job\ntime: 2h\nsetup: [echo job]\nenv: {B: job, C: null}\n"
        "sbatch: {mem_per_cpu: 1G, exclusive: yes, qos: null}\nscript: train.py",
    )
    text = printed("--config", "job.yaml", "-t3h", "--env", "A=flag", "--drop", "open-mode")
    assert set(directives(text)) == {
        *("--account=site", "--partition=job", "--time=03:00:00", "--mem-per-cpu=1G"),
        *("--exclusive", "--signal=USR1@600", "--job-name=train", "--output=train-%j.out"),
    }
    assert "\necho job\nexport A=flag\nexport B=job\n\n" in text and "echo site" not in text


def test_any_directive_can_be_given_or_dropped_by_a_flag():
    flags = ["--qos", "high", "--no-requeue", "--exclusive=user", "--sbatch", "container-image=a#b"]
    drops = [f"--drop={name}" for name in ("job-name", "output", "open-mode", "signal")]
    assert directives(printed(*flags, *drops, "train.py")) == [
        *("--qos=high", "--no-requeue", "--exclusive=user", '--container-image="a#b"'),
    ]


def test_directive_that_looks_misspelt_is_passed_on_with_a_warning():
    result = sbatch("--sbatch", "constrant=a100", "train.py")
    assert "--constrant=a100" in directives(result.out)
    assert "Did you mean constraint?" in result.err


def test_cpu_job_leaves_out_the_sites_lines_for_gpus():
    write("ddplaunch/site.yaml", "gpus_per_node: 4\ncpus_per_gpu: 8")
    result = sbatch("--gpus-per-node", "0", "train.py")
    assert result.status == 0 and "gpu" not in " ".join(directives(result.out))
    assert "cpus-per-gpu is left out" in result.err


def test_short_job_is_warned_late_enough_to_do_some_work():
    assert "--signal=B:USR1@30" in directives(printed("--time", "2m", "train.py"))


def test_launcher_options_come_from_the_file_and_from_flags():
    write("job.yaml", "launch: {Device: cuda, max_restarts: 2, tag-output: yes, debug: false}")
    flags = ["--device", "cpu", "--srun-args", "--mpi=none -l"]
    printed("--config", "job.yaml", "--python", recorder(), "-o", "job", *flags, "train.py", "-x")
    assert recorded("job")[1] == [
        *("--device=cpu", "--max-restarts=2", "--tag-output", "--srun-args=--mpi=none -l"),
        *("train.py", "-x"),
    ]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("train.py:main -- x", "train.py:main -- x"),
        ("-m pkg.train -m", "--module pkg.train -m"),
        ("--no-python nvidia-smi -L", "--no-python nvidia-smi -L"),
        ("--chdir sub doctor", "./doctor"),
    ],
)
def test_every_kind_of_entry_is_passed_on(line, expected):
    write("sub/doctor", "")
    printed("--python", recorder(), "-o", "job", *line.split())
    assert recorded("job")[1] == expected.split()


def test_sweep_gives_each_task_its_own_arguments_and_log():
    write("job.yaml", "sweep: {lr: [1e-3, 3e-4], opt.shift=: [a b, 1.10], -k: [-1e-3]}")
    printed(
        "--config", "job.yaml", "--python", recorder(), "-o", "job", "-a", "%2", "train.py", "x"
    )
    assert {"--array=0-3%2", "--output=train-%A_%a.out"} < set(directives(Path("job").read_text()))
    assert [recorded("job", SLURM_ARRAY_TASK_ID=str(task))[1] for task in range(4)] == [
        ["train.py", "x", "--lr", lr, f"opt.shift={shift}", "-k=-1e-3"]
        for lr in ("1e-3", "3e-4")
        for shift in ("a b", "1.10")
    ]


def tasks_of(*arguments):
    assert main([*arguments, "--python", recorder(), "--force", "-o", "job", "train.py"], HERE) == 0
    count = len(re.findall(r"\d\) set --", Path("job").read_text()))
    return [recorded("job", SLURM_ARRAY_TASK_ID=str(task))[1][1:] for task in range(count)]


def test_sweep_may_list_its_combinations_and_flags_add_to_them_or_beat_them():
    write("job.yaml", "sweep:\n- {lr: 1e-3, bs: 32}\n- lr: 3e-4\n  bs: null\n  opt=: '[a, b]'")
    first, second = ["--lr", "1e-3", "--bs", "32"], ["--lr", "3e-4", "opt=[a, b]"]
    assert tasks_of("--config=job.yaml") == [first, second]
    assert tasks_of("--config=job.yaml", "--sweep=seed=0,1") == [
        [*words, "--seed", seed] for words in (first, second) for seed in "01"
    ]
    assert tasks_of("--config=job.yaml", "--sweep=lr=7") == [
        [*words[2:], "--lr", "7"] for words in (first, second)
    ]


WORD = st.text("ab1.-", min_size=1, max_size=3) | st.sampled_from(["it's", "'a,]'", '"b, c"'])
NESTED = st.recursive(
    WORD,
    lambda inner: st.builds(
        lambda pair, items: pair[0] + ",".join(items) + pair[1],
        st.sampled_from(["[]", "()", "{}"]),
        st.lists(inner, max_size=3),
    ),
    max_leaves=5,
)


@given(st.lists(NESTED, min_size=1, max_size=4))
def test_comma_inside_brackets_or_quotes_splits_no_swept_value(values):
    _, flags = read_flags(["--sweep", "k==" + ",".join(values)])
    assert flags.fields("")["sweep"].fields("")["k="].texts("") == values


def test_hydras_lists_are_swept_whole():
    assert tasks_of("--sweep", "layers==[1,2],[3,4]") == [["layers=[1,2]"], ["layers=[3,4]"]]


def test_spares_and_a_range_of_nodes_are_keys_and_flags():
    keys = "nodes: 4\nspare_nodes: 1\nnnodes: 2:3\nrequeue_on: [lost-node]\nnode_timeout: 20"
    flags = ["--requeue-on=lost-node", "--node-timeout=20", "--spare-nodes=1", "--nnodes=2:3"]
    text = printed("--config", write("job.yaml", keys), "train.py")
    assert text == printed("-N4", *flags, "train.py") and set(flags) < set(text.split())


@pytest.mark.parametrize(
    ("name", "text", "way"),
    [
        ("old.sbatch", "python train.py", "`ddplaunch sbatch --submit old.sbatch`"),
        ("job", "\ufeff#!/bin/bash\r\n#SBATCH -N2\r\n", "`ddplaunch sbatch --submit job`"),
        ("run", "#!/bin/sh\npython train.py", "add --no-python"),
        ("job.yml", "script: train.py", "--config job.yml"),
    ],
)
def test_file_that_python_cannot_run_is_refused_with_the_way(name, text, way):
    assert way in refusal(write(name, text))


@pytest.mark.parametrize(
    ("setup", "warned"),
    [
        ("source env2/bin/activate", True),
        ("module load cuda && . '/a b/bin/activate'", True),
        ("conda activate other", True),
        ("ml gcc Python/3.11", True),
        ("module load cuda  # not python", False),
        ("# conda activate other", False),
        (f"source {sys.prefix}/bin/activate", False),
    ],
)
def test_setup_that_activates_another_python_is_warned_of(setup, warned, capsys):
    main(["--setup", setup, "-o", "job", "train.py"], HERE)
    assert ("add `--python python`" in capsys.readouterr().err) == warned
    main(["--setup", setup, "--python=python", "-o", "other", "train.py"], HERE)
    assert capsys.readouterr().err == ""


def test_another_file_is_replaced_only_with_force():
    assert printed("-o", "job", "train.py") == printed("-o", "job", "train.py") == ""
    result = sbatch("-o", "job", "-N2", "train.py")
    assert result.status == 2 and "--force" in result.err
    assert Path("job").read_text() == printed("train.py")
    printed("-o", "job", "--force", "-N2", "train.py")
    assert "--nodes=2" in directives(Path("job").read_text())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("misspelt-key", ["line 2", "Did you mean gpus_per_node?"]),
        ("ambiguous-time", ["line 2", "12:00:00", "00:12:00"]),
        ("repeated-key", ["line 1", "line 4"]),
        ("tab-indent", ["line 4", "no tab"]),
        ("missing", ["No such file"]),
    ],
)
def test_wrong_case_is_refused_with_its_place_and_fix(name, words):
    message = refusal("--config", CASES / f"{name}.yaml")
    assert all(word in message for word in [f"{name}.yaml", *words]), message


ALIASES = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(15))
WRONG_FILES = {
    "line 2: Cpus-Per-Gpu is already set at job.yaml, line 1": "cpus_per_gpu: 1\nCpus-Per-Gpu: 2",
    "line 1: nodes takes text, not a list": "nodes:\n  - 2",
    "line 1: env takes a mapping, not a list": "env: [A=1]",
    "line 2: an item of setup takes text, not a mapping": "setup:\n- echo a: b",
    "line 1: unknown key 'qos'. It is an option of sbatch": "qos: high",
    "line 2: the launcher has no option 'devise'. Did you mean device?": "launch:\n  devise: cpu",
    "line 2: --device": "launch:\n  device: cpus",
    "line 1: this ddplaunch reads job files of version 1, not '2'": "version: 2\nnew_key: 1",
    "line 1: job-name holds '\\n'": 'name: "a\\n#SBATCH --nodes=9"',
    "line 1: an item of args holds '\\x00'": 'args: ["a\\0b"]',
    "line 1: 'A;B' cannot name a variable": "env: {A;B: 1}",
    "line 1: exclusive is empty": "sbatch: {exclusive: }",
    "line 2: time is also set at job.yaml, line 1": "time: 1h\nsbatch: {time: 2h}",
    "line 1: sweep 'lr' needs a name and a list": "sweep: {lr: []}",
    "line 2: a sweep that is a list takes combinations": "sweep:\n- 0.1",
    "line 2: sweep 'lr=1' needs a name, a colon and a value": "sweep:\n- {lr=1}",
    "line 1: sweep lists no combination": "sweep: []",
    "line 1: hosts cannot be used": "hosts: a,b",
    "line 2: array 0-2 goes beyond the sweep": "sweep: {a: [1, 2]}\narray: 0-2",
    "line 2: the sweep's tasks would share x.out": "sweep: {a: [1, 2]}\nsbatch: {output: x.out}",
    "this sweep is too large": "sweep:\n" + "".join(f"  k{n}: [0, 1]\n" for n in range(40)),
    "line 3: a second YAML document": "nodes: 1\n---\nnodes: 2",
    "line 1: YAML reads !x as a tag": "args: [!x y]",
    "line 1: YAML reads *a as an alias": "args: &a [*a]",
    "from line 1": "args: [a,\nnodes: 2\n",
    "line 2: this holds a no-break space": "nodes: 1\nmem:\xa01G\ntime: 1h",
    "is not plain text": "name: \x01",
    "is over 1 MB": "#" * 1_000_001,
    "nested over 20 deep": "args: " + "[" * 100_000,
    "aliases expand this file": ALIASES,
}


@pytest.mark.parametrize("words", WRONG_FILES)
def test_wrong_file_is_refused(words):
    write("job.yaml", WRONG_FILES[words])
    assert words in refusal("--config", "job.yaml", "train.py")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--gpu-per-node 4 train.py", "Did you mean --gpus-per-node?"),
        ("--time 12:00 train.py", "--time: time '12:00' is ambiguous"),
        ("--mem --submit train.py", "--mem needs a value"),
        ("--submit=no train.py", "--submit takes no value"),
        ("--wait train.py", "Use --follow"),
        ("--sbatch qos train.py", "qos is empty"),
        ("--env A train.py", "NAME=VALUE"),
        ("--nodes 2", "no script"),
        ("--nnodes 2 train.py", "Use nodes"),
        ("-N2 --spare-nodes 2 train.py", "Raise nodes to 3"),
        (
            "-N2-4 --spare-nodes 1 --nnodes 2:3 train.py",
            "needs 3 nodes, but the job may get only 2",
        ),
        ("--sweep a=[1,2 train.py", "lacks a closing ]"),
        ("--sweep lr=1,2 --placeholders train.py {lrr}", "no value for {lrr}"),
        ("--sweep task=a,b --placeholders train.py {task}", "Write {--task}"),
        ("--snapshot=big train.py", "is no size"),
        ("--output a\\b.out train.py", "holds a backslash"),
        ("trian.py", "trian.py"),
        ("--dry-run train.py", "would start nothing"),
    ],
)
def test_wrong_flags_are_refused(line, words):
    assert words in refusal(*line.split())


KEYS = st.sampled_from(
    [key for key in ALL_KEYS if key not in ("template", "snapshot")] + ["device"]
)
PIECES = st.sampled_from([*"[]{},:-'\"\\#|>?\t\n ", "\n  ", ": ", "&a ", "*a", "null", "1", "%2"])


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(KEYS, st.lists(PIECES | KEYS, max_size=6).map("".join), max_size=3))
def test_any_file_gives_a_job_or_one_line_with_its_place(entries):
    write("job.yaml", "".join(f"{key}: {value}\n" for key, value in entries.items()))
    try:
        main(["--config", "job.yaml", "--force", "-o", "job", "train.py"], HERE)
    except UsageError as error:
        assert str(error).startswith("job.yaml, line ") and "\n" not in str(error)
    else:
        assert " -m ddplaunch " in Path("job").read_text()


@pytest.mark.parametrize(
    ("flag", "warning"),
    [
        ("--sweep=lr=1,2", "Write `--sweep lr==A,B`"),
        ("--sweep=lr==1,2", None),
        ("--setup=uv sync", "the job's Python stays"),
    ],
)
def test_job_that_would_fail_after_the_queue_gets_a_warning_now(flag, warning):
    result = succeeded(ddplaunch("sbatch", flag, write("t.py", "@hydra.main()\ndef f(c): ...")))
    assert warning in result.err if warning else not result.err


def test_python_that_uv_is_about_to_delete_gets_a_warning():
    Path("builds-v0").mkdir()
    Path("builds-v0/.tmp1").symlink_to(sys.prefix)
    python = Path("builds-v0/.tmp1/bin/python").absolute()
    result = succeeded(run(python, "-m", "ddplaunch", "sbatch", write("t.py", "")))
    assert f"uv deletes {python}" in result.err

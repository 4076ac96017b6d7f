"""The manual's commands and snippets run, and its links and reference are current."""

import re
import shlex
from pathlib import Path

import pytest
from support.processes import EXAMPLES, ROOT, ddplaunch, run, succeeded, write

from ddplaunch.base.options import read_options
from ddplaunch.cli.parser import parse
from ddplaunch.cli.run import build_parser

pytestmark = pytest.mark.local

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").glob("*.md")),
]
ON_CPU = {"DDPLAUNCH_DEVICE": "cpu"}
IMPORTS = "import torch, torch.distributed as dist, ddplaunch\n"
# What a snippet may take for granted.
SCENE = """
ctx = ddplaunch.init()
model, batch = torch.nn.Linear(2, 2), torch.ones(2)
def tokenizer(text, return_tensors): return {"input_ids": torch.tensor(list(text.encode()))}
"""


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", page.read_text())


def each_block(language, wanted=lambda text: True):
    found = {
        f"{page.name}-{number}": text
        for page in PAGES
        if page.name not in ("recipes.md", "python-jobs.md")  # Other files run their blocks.
        for number, text in enumerate(blocks(page, language))
        if wanted(text)
    }
    assert found
    return pytest.mark.parametrize("text", found.values(), ids=found)


@pytest.fixture(autouse=True)
def _as_in_a_checkout(_own_folder_and_processes):
    Path("examples").symlink_to(EXAMPLES)


@pytest.mark.full
@each_block("sh", lambda text: "scripts/test" not in text)
def test_shell_block_runs(text):
    command = text.rpartition(".venv/bin/")[2]  # what comes before is the installation
    command += "" if "--steps" in command else " --steps 10"
    assert "sample:" in succeeded(run("sh", "-ec", command.replace("\n --", " --"))).out


@pytest.mark.full
@each_block(
    "bash", lambda text: re.search(r"\nddplaunch .*examples/", text) and "--signal" not in text
)
def test_job_file_runs(cluster, text):
    options = text.replace("#SBATCH hetjob", "#SBATCH :")
    options = " ".join(re.findall(r"(?m)^#SBATCH (.*)", options))
    body = text[text.index("\nddplaunch ") :]
    assert "ranks on 2 nodes" in succeeded(cluster.submit(options, body, ".", ON_CPU).finish()).out


@pytest.mark.full
@each_block("python")
def test_python_block_runs(text):
    if "ddplaunch.spawn(" in text and not text.endswith("]\n"):
        succeeded(run("python", write("t.py", IMPORTS + text), env=ON_CPU))
    elif "ddplaunch.spawn(" in text:  # its last comment shows the result
        text, _, shown = text.rstrip().rpartition("  # ")
        text = text.replace("ddplaunch.spawn(", "result = ddplaunch.spawn(") + "\nprint(result)"
        assert (
            succeeded(run("python", write("t.py", IMPORTS + text), env=ON_CPU)).out == f"{shown}\n"
        )
    else:
        succeeded(ddplaunch("--nproc-per-node=2", write("t.py", IMPORTS + SCENE + text)))


def test_requeue_example_saves_when_it_is_warned_and_resumes():
    example = blocks(ROOT / "docs/api.md", "python")[1]
    warn = "    if state['step'] == 9: __import__('signal').raise_signal(15)\n"
    script = write(
        "t.py",
        example.replace("    if ctx.should", f"{warn}    if ctx.should")
        + "print(state['weights'][0])",
    )
    warned = ddplaunch(script)
    assert (warned.status, warned.out, "not requeued" in warned.err) == (1, "", True)
    assert succeeded(ddplaunch(script)).out == "tensor(100.)\n"


def test_job_file_in_the_manual_is_what_the_command_prints():
    write("train.py", "")
    command, _, shown = blocks(ROOT / "docs/job-files.md", "console")[0].partition("\n")
    printed = succeeded(run("sh", "-c", command.removeprefix("$ "))).out
    assert re.sub(r"(?m)^exec \S+", "exec /path/to/venv/bin/python", printed) == shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_launch_commands_use_flags_that_exist_and_links_lead_somewhere(page):
    text = page.read_text().replace("\\\n", " ")
    for command in re.findall(r"(?m)(?:^|[` ])ddplaunch (--[^`\n]* \S+\.py)", text):
        read_options(parse(build_parser(), shlex.split(command))[0], {})
    prose = re.sub(r"(?ms)^```.*?^```$", "", text)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("name", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_source_files_that_the_developers_pages_name_exist(name):
    named = re.findall(r"`((?!tests/)\w+/[\w/]+\.py)`", (ROOT / name).read_text())
    assert named
    assert not [path for path in named if not (ROOT / "ddplaunch" / path).exists()]


def test_command_line_reference_is_current():
    succeeded(run("python", ROOT / "scripts/write-cli-reference", "cli.md"))
    assert Path("cli.md").read_text() == (ROOT / "docs/cli.md").read_text()


def test_readmes_failure_report_is_a_real_one(cluster):
    script = """
        import torch, torch.distributed as dist

        def load(step):
            if (dist.get_rank(), step) == (3, 7):
                raise ValueError("shard 7 is empty")
            return torch.ones(8)

        for step in range(100):
            dist.all_reduce(load(step))
    """
    write("train.py", script)
    job = cluster.submit("-w gpu08,gpu09 --ntasks-per-node=2", "ddplaunch train.py", ".")
    (shown,) = blocks(ROOT / "README.md", "text")

    def steady(log):
        lines = log.replace(f"{Path.cwd()}/", "").splitlines()
        varying = ("as a result", "^^", "~~")
        lines = [re.sub(r"job \d+, started [\d-]+ [\d:]+", "job, started", x) for x in lines]
        return [x for x in lines if not any(v in x for v in varying)]

    assert steady(job.finish().out) == steady(shown)

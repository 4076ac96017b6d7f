"""Submit jobs and ask about them, as a user on the login node does."""

import json
import os
import re
import subprocess
import textwrap
from pathlib import Path

from support.processes import ddplaunch, succeeded, wait_until, write


def git(*arguments, cwd="."):
    who = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    command = ["git", *who, "-c", "protocol.file.allow=always", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout


def commit_all(folder="."):
    git("init", cwd=folder)
    git("add", "--all", cwd=folder)
    git("commit", "--message=all", cwd=folder)
    return git("rev-parse", "HEAD", cwd=folder).strip()


def program(name, shell):
    path = write(name, f"#!/bin/bash\n{shell}\n")
    path.chmod(0o755)
    return path


def runs(**how):
    """Return what `status` lists on this machine, outside any cluster."""
    return json.loads(succeeded(ddplaunch("status", "--json", **how)).out)["runs"]


def facts(tasks, *names):
    return [tuple(task[name] for name in names) for task in tasks]


def state_files():
    top = Path(os.environ["XDG_STATE_HOME"], "ddplaunch")
    return [top, *top.rglob("*")]


class History:
    def __init__(self, cluster, command="ddplaunch"):
        self.cluster, self.command = cluster, command
        self.env = {"XDG_CONFIG_HOME": Path.cwd()}
        # The cluster serves other tests too, and Slurm keeps their jobs for a while.
        self._others = set(cluster.slurm("squeue", "-h", "-t", "all", "-o", "%F").split())

    def start(self, *arguments, env=None, **how):
        env = {**self.env, **(env or {})}
        return self.cluster.start("head", self.command, *arguments, env=env, **how)

    def run(self, *arguments, **how):
        return self.start(*arguments, **how).wait()

    def out(self, *arguments, **how):
        lines = succeeded(self.run(*arguments, **how)).out.splitlines(keepends=True)
        is_table = arguments == ("status",)
        return "".join(
            x for x in lines if not (is_table and re.split("[_ ]", x)[0] in self._others)
        )

    def submit(self, *arguments, **how):
        return json.loads(self.out("sbatch", "--submit", "--json", *arguments, **how))["job_id"]

    def tasks(self, *arguments, **how):
        listed = json.loads(self.out("status", "--json", *arguments, **how))["runs"]
        return [run for run in listed if run["job_id"] not in self._others]

    def by_hand(self, text, *words):
        write("job.sh", f"#!/bin/bash\n{textwrap.dedent(text).strip()}\n")
        return self.cluster.slurm(*self.cluster.as_user("sbatch", "--parsable", *words)).strip()

    def resubmit(self, *arguments, **how):
        return json.loads(self.out("resubmit", "--json", *arguments, **how))["job_id"]

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S*)", self.cluster.slurm("scontrol", "show", "job", job))[1]

    def release(self, job):
        """Let a held job run, and wait for its end."""
        self.cluster.slurm("scontrol", "release", job, check=False)
        self.wait(job)

    def wait(self, job):
        wait_until(lambda: not self.cluster.slurm("squeue", "-h", "-j", job), f"job {job}'s end")

    def forgetful(self, accounting="echo Slurm accounting storage is disabled >&2; exit 1"):
        """Variables under which Slurm has forgotten every job. `accounting` stands for sacct."""
        program("forgetful/squeue", "")
        folder = program("forgetful/sacct", accounting).parent
        return {"PATH": f"{folder}:{self.cluster.env['PATH']}"}

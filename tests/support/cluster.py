"""A real Slurm on a test network. Each node claims 8 CPUs and 4 placeholder GPUs."""

import contextlib
import itertools
import os
import re
import shlex
import shutil
import stat
import subprocess
import sysconfig
import tempfile
import uuid
from pathlib import Path

import psutil

from support.network import Network
from support.processes import MARK, USAGE_LINE, Result, assert_none_left, clean_env, wait_until

NODES = ["gpu08", "gpu09", "gpu10", "gpu11"]
RELEASES = Path("/var/tmp/ddplaunch-slurm")  # filled by scripts/install-slurm
ACTIVE_STATES = ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "REQUEUED", "SUSPENDED")
ACTIVE_STATES += ("SIGNALING",)


def why_unavailable(release=None):
    if os.geteuid() != 0:
        return "the test cluster needs root"
    if not all(shutil.which(tool) for tool in ("slurmctld", "slurmd", "munged", "ip", "nft")):
        return "Slurm is not installed: run scripts/install-slurm"
    if release and not (RELEASES / release / "programs").is_dir():
        return f"Debian {release}'s Slurm is not installed: run scripts/install-slurm {release}"
    return None


def is_running(process):
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE


class Job:
    def __init__(self, cluster, job_id, log_path, mark=None):
        self.cluster, self.id, self.log_path, self.mark = cluster, job_id, Path(log_path), mark

    @property
    def log(self):
        exists = self.log_path.exists()
        text = self.log_path.read_bytes().decode(errors="surrogateescape") if exists else ""
        return USAGE_LINE.sub("", text)

    def _records(self):
        return self.cluster.slurm("scontrol", "-o", "show", "job", self.id)

    def field(self, name):
        return re.search(rf"\b{name}=(\S*)", self._records())[1]

    def active(self):
        states = re.findall(r"JobState=(\w+)", self._records())
        return any(state in ACTIVE_STATES for state in states)

    def wait_for(self, text, count=1):
        polls = itertools.count(1)

        def seen():
            found = self.log.count(text) >= count
            if not found and next(polls) % 40 == 0:  # asking Slurm costs more than reading
                assert self.active() or self.log.count(text) >= count, self.log
            return found

        wait_until(seen, lambda: f"{text!r} in:\n{self.log}")

    def finish(self):
        """Wait for the job, require that it left no process, and return its status and log."""
        wait_until(lambda: not self.active(), lambda: f"job {self.id}:\n{self.log}")
        if self.mark:
            assert_none_left(self.mark)
        code, signal = map(int, self.field("ExitCode").split(":"))
        return Result(128 + signal if signal else code, self.log, self.log)


class Cluster(Network):
    """`release` names a Debian release whose Slurm runs in place of this machine's."""

    settings = {}  # noqa: RUF012 (these three are a subclass's changes)
    cgroup_settings = ()
    gpu_numbers = ((1, 3),) * 4

    def __init__(self, release=None):
        super().__init__(f"t{uuid.uuid4().hex[:8]}", NODES)
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-"))
        self.root = RELEASES / release if release else Path("/")
        programs = f"{self.root}/programs:" if release else ""
        self.env = {
            "SLURM_CONF": self.folder / "slurm.conf",
            "PATH": programs + clean_env()["PATH"],
            "CUDA_VISIBLE_DEVICES": None,
        }

    def up(self):
        super().up()
        self._configure()
        munge = self.folder / "munge"
        self.slurm("mungekey", "--create", f"--keyfile={munge}.key")
        files = [f"--{kind}-file={munge}.{kind}" for kind in ("key", "pid", "log", "seed")]
        self._daemon("head", "munged", "--force", f"--socket={munge}.socket", *files)
        self.start_controller()
        stepd = shutil.which("slurmstepd", path=self.env["PATH"])
        for node in self.nodes:
            self.start_node(node, "slurmd", "-N", node, "-d", stepd)
        self.wait_idle()

    def start_controller(self):
        self._daemon("head", "slurmctld")

    def start_node(self, node, *slurmd):
        self._daemon(node, *slurmd)

    def as_user(self, *command):
        return command

    def _daemon(self, host, *command):
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        subprocess.run(self.on(host, *command), env=clean_env(**self.env), check=True, **quiet)

    def _configure(self):
        folder = self.folder
        (folder / "state").mkdir()
        for index, numbers in enumerate(self.gpu_numbers):
            os.mknod(folder / f"nvidia{index}", stat.S_IFCHR | 0o666, os.makedev(*numbers))
            (folder / f"nvidia{index}").chmod(0o666)
        (folder / "gres.conf").write_text(
            f"Name=gpu File={folder}/nvidia[0-3]\nName=nic Count=2 Flags=CountOnly\n"
        )
        # 22.05 cannot turn cgroups off, but never touches them with these plugins.
        cgroups = "cgroup/v1" if self.root == Path("/") else "disabled"
        (folder / "cgroup.conf").write_text(
            "\n".join([f"CgroupPlugin={cgroups}", *self.cgroup_settings])
        )
        settings = {
            "ClusterName": self.name,
            "SlurmctldHost": "head(10.77.0.1)",
            "SlurmUser": "root",
            "AuthType": "auth/munge",
            # A requeued job waits cred_expire seconds before it may start again.
            "AuthInfo": f"socket={folder}/munge.socket,cred_expire=10",
            "PluginDir": self.root
            / "usr/lib"
            / sysconfig.get_config_var("MULTIARCH")
            / "slurm-wlm",
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "spool-%n",
            "SlurmctldPidFile": folder / "head.pid",
            "SlurmdPidFile": folder / "%n.pid",
            "SlurmctldLogFile": folder / "head.log",
            "SlurmdLogFile": folder / "%n.log",
            "SrunPortRange": "61000-62000",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SlurmdParameters": "config_overrides",
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=1,sched_min_interval=0",
            "GresTypes": "gpu,nic",
            "MpiDefault": "none",
            "ReturnToService": 2,
            "KillWait": 10,
            "PreemptType": "preempt/partition_prio",
            "PreemptMode": "REQUEUE",
            "SlurmctldParameters": "preempt_send_user_signal",
            "PartitionName": "main Nodes=ALL Default=YES MaxTime=INFINITE State=UP",
        }
        lines = [f"{name}={value}\n" for name, value in (settings | self.settings).items()]
        lines += [
            f"NodeName={node} NodeAddr=10.77.0.{self.number[node]} CPUs=8 RealMemory=16000"
            " Gres=gpu:4,nic:2\n"
            for node in self.nodes
        ]
        # main pre-empts this one, which a user's scontrol shows only if asked for all.
        lines += ["PartitionName=low Nodes=ALL PriorityTier=0 GraceTime=120 Hidden=YES\n"]
        (folder / "slurm.conf").write_text("".join(lines))

    def down(self):
        super().down()
        shutil.rmtree(self.folder)

    @contextlib.contextmanager
    def controller_away(self):
        controller = psutil.Process(int((self.folder / "head.pid").read_text()))
        controller.terminate()
        wait_until(lambda: not is_running(controller), "the controller's end")
        try:
            yield
        finally:
            self._daemon("head", "slurmctld")
            wait_until(lambda: "is UP" in self.slurm("scontrol", "ping", check=False), "its return")

    def reset(self):
        """Undo a test's filters and hosts files, and end its jobs."""
        for host in self.number:
            self.filter(host)
            self.write_hosts(host)
        self.slurm("scancel", "--partition=main")
        self.slurm("scancel", "--partition=low")
        self.wait_idle()

    def wait_idle(self):
        def idle():
            count = self.slurm(
                "sinfo", "-h", "-p", "main", "-t", "idle", "-o", "%D", check=False
            ).strip()
            return count == str(len(self.nodes)) and not self.slurm("squeue", "-h")

        wait_until(idle, f"idle nodes; see {self.folder}")

    def slurm(self, *command, check=True, env=None, **how):
        """Run a short command on the login node and return its output."""
        env = clean_env(**{**self.env, **(env or {})})
        done = subprocess.run(
            self.on("head", *command), env=env, capture_output=True, text=True, timeout=60, **how
        )
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout

    def start(self, host, *command, env=None, **how):
        return super().start(host, *self.as_user(*command), env={**self.env, **(env or {})}, **how)

    def submit(self, options, body, cwd, env=None):
        """Submit the shell text `body`. In `options`, ` : ` separates heterogeneous components."""
        mark = uuid.uuid4().hex
        log = Path(cwd, f"{mark}.log").absolute()
        header = [f"#SBATCH --output={log} --open-mode=append"]
        header += ["\n#SBATCH hetjob\n".join(f"#SBATCH {part}" for part in options.split(" : "))]
        script = "\n".join(["#!/bin/bash", *header, body, ""])
        env = {MARK: mark, **(env or {})}
        job_id = self.slurm(
            *self.as_user("sbatch", "--parsable"), input=script, cwd=cwd, env=env
        ).strip()
        return Job(self, job_id, log, mark)


def shell(*words):
    return shlex.join(map(str, words))

"""A test cluster as most sites configure theirs: cgroups, pinning, and a user who is not root."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from support.cluster import Cluster
from support.processes import ROOT, clean_env, wait_until

CONTROLLERS = ("cpuset", "devices", "freezer")
AS_USER = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]


def own_cgroup(controller):
    found = re.search(rf"(?m)^\d+:{controller}:/(.*)$", Path("/proc/self/cgroup").read_text())
    return found and Path("/sys/fs/cgroup", controller, found[1])


def why_not_confined():
    if not all((group := own_cgroup(each)) and os.access(group, os.W_OK) for each in CONTROLLERS):
        return f"the kernel offers no writable cgroup v1 for {', '.join(CONTROLLERS)}"
    return None


def open_to_user(folder, base):
    """Let the job's user write in a test's folder, which pytest has made private."""
    folder.chmod(0o777)
    for each in (*folder.parents[: len(folder.relative_to(base).parts)], *base.parents[:2]):
        if each.owner() == "root" and each.name.startswith(("pytest-", "popen-")):
            each.chmod(0o755)


class UserCluster(Cluster):
    """Its jobs belong to `nobody`."""

    def up(self):
        self.folder.chmod(0o755)
        (home := self.folder / "home").mkdir()
        home.chmod(0o777)
        self.env |= {"HOME": home, "USER": "nobody", "LOGNAME": "nobody"}
        super().up()

    def on(self, host, *command):
        """Python may be installed in root's home. Each command's own mounts show just that part."""
        needed = [Path(each).resolve() for each in (sys.base_prefix, sys.prefix, ROOT)]
        closed = {p: [a for a in p.parents if not a.stat().st_mode & 0o001] for p in needed}
        hidden = [
            (path, self.folder / f"shown-{n}") for n, path in enumerate(needed) if closed[path]
        ]
        steps = [["mkdir", "-p", spare] for _, spare in hidden]
        steps += [["mount", "--bind", path, spare] for path, spare in hidden]
        for top in {closed[path][-1] for path, _ in hidden}:
            steps.append(["mount", "-t", "tmpfs", "-o", "mode=755", "none", top])
        for path, spare in hidden:
            steps += [["mkdir", "-p", path], ["mount", "--bind", spare, path]]
        script = "".join(f"{shlex.join(map(str, step))}\n" for step in steps)
        return super().on(host, "sh", "-ec", f'{script}exec "$@"', "sh", *command)

    def as_user(self, *command):
        return [*AS_USER, *command]


class FragileCluster(UserCluster):
    """It marks a silent node DOWN soon."""

    settings = {"SlurmdTimeout": 25, "MessageTimeout": 5}  # noqa: RUF012

    def await_down(self, node):
        wait_until(lambda: "DOWN" in self.slurm("scontrol", "show", "node", node), f"{node} DOWN")


class UnshrinkableCluster(FragileCluster):
    def _configure(self):
        super()._configure()
        conf = self.folder / "slurm.conf"
        conf.write_text(conf.read_text().replace("=batch_sched", "=disable_job_shrink,batch_sched"))


class ConfinedCluster(UserCluster):
    settings = {"ProctrackType": "proctrack/cgroup", "TaskPlugin": "task/cgroup,task/affinity"}  # noqa: RUF012
    cgroup_settings = ("ConstrainCores=yes", "ConstrainDevices=yes")
    gpu_numbers = tuple((195, index) for index in range(4))

    def start_node(self, node, *slurmd):
        """Entering a network namespace hides the cgroups, so the node mounts its own again."""
        groups = self._cgroups(node)
        for group in groups:
            group.mkdir()
        for name in ("cpuset.cpus", "cpuset.mems"):
            (groups[0] / name).write_text((groups[0].parent / name).read_text())

        def enter():
            for group in groups:
                (group / "cgroup.procs").write_text("0")

        mounts = "cd /sys/fs; mount -t tmpfs none cgroup; "
        mounts += "".join(
            f"mkdir cgroup/{c}; mount -t cgroup -o {c} none cgroup/{c}; " for c in CONTROLLERS
        )
        command = self.on(
            node, "unshare", "--cgroup", "sh", "-ec", f'{mounts}cd /; exec "$@"', "sh", *slurmd
        )
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        subprocess.run(command, env=clean_env(**self.env), check=True, preexec_fn=enter, **quiet)

    def _cgroups(self, node):
        return [own_cgroup(controller) / self.namespace(node) for controller in CONTROLLERS]

    def down(self):
        super().down()
        tops = [group for node in self.nodes for group in self._cgroups(node)]

        def removed():  # a cgroup can go only once its processes have
            for folder, _, _ in (each for top in tops for each in os.walk(top, topdown=False)):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
            return not any(top.exists() for top in tops)

        wait_until(removed, "the cgroups' removal")

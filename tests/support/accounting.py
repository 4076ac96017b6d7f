"""A test cluster with a real accounting database, a QOS that pre-empts, and a hidden partition."""

import subprocess
from pathlib import Path

import psutil

from support.cluster import is_running
from support.confined import ConfinedCluster, UserCluster, why_not_confined
from support.processes import wait_until

_Base = UserCluster if why_not_confined() else ConfinedCluster


class AccountedCluster(_Base):
    """Its jobs belong to `nobody`, under cgroups if the kernel offers them."""

    settings = _Base.settings | {
        "AccountingStorageType": "accounting_storage/slurmdbd",
        "AccountingStorageHost": "head",
        "JobAcctGatherType": "jobacct_gather/linux",
        "JobAcctGatherFrequency": "task=1",
        "SelectTypeParameters": "CR_CPU_Memory",
        "DefMemPerCPU": 500,
        "PreemptType": "preempt/qos",
        "PreemptMode": "CANCEL",
    }

    def _configure(self):
        self.settings = self.settings | {"AccountingStoragePass": f"{self.folder}/munge.socket"}
        super()._configure()

    def start_controller(self):
        folder = self.folder
        # The database asks for no password, since it listens on the login node's loopback alone.
        database = ["mariadbd", "--no-defaults", "--user=root", f"--datadir={folder}/db"]
        database += [f"--log-error={folder}/db.log", "--innodb-log-file-size=8M"]
        database += ["--innodb-flush-log-at-trx-commit=0", "--debug-no-sync"]
        (folder / "db/mysql").mkdir(parents=True)
        tables = Path("/usr/share/mysql/mysql_system_tables.sql").read_text()
        self.slurm(*database, "--bootstrap", input=f"USE mysql;\n{tables}")
        serving = [
            "--skip-grant-tables",
            "--bind-address=127.0.0.1",
            f"--socket={folder}/db.socket",
        ]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run(
            self.on("head", "setsid", "--fork", *database, *serving), check=True, **quiet
        )
        (folder / "slurmdbd.conf").write_text(
            f"DbdHost=head\nSlurmUser=root\nAuthType=auth/munge\nAuthInfo=socket={folder}/munge.socket\n"
            f"PidFile={folder}/dbd.pid\nLogFile={folder}/dbd.log\nStorageHost=127.0.0.1\n"
            "StorageType=accounting_storage/mysql\nStorageUser=root\n"
        )
        (folder / "slurmdbd.conf").chmod(0o600)
        wait_until((folder / "db.socket").exists, "the database")
        self.start_accounting()
        self.manage("add", "cluster", self.name)
        self.manage("add", "qos", "low", "GraceTime=120", "PreemptMode=requeue")
        self.manage("modify", "qos", "normal", "set", "Preempt=low")
        super().start_controller()

    def manage(self, *words):
        self.slurm("sacctmgr", "--immediate", *words)

    def start_accounting(self):
        self._daemon("head", "slurmdbd")
        listing = ["sacctmgr", "-n", "list", "qos"]
        wait_until(lambda: self.slurm(*listing, check=False), "slurmdbd")

    def stop_accounting(self):
        daemon = psutil.Process(int((self.folder / "dbd.pid").read_text()))
        daemon.kill()
        wait_until(lambda: not is_running(daemon), "slurmdbd's end")

    def await_accounted(self, job):
        def has_ended():
            states = self.slurm("sacct", "-nPX", "--federation", "-j", job, "-o", "State")
            return states and not any(word in states for word in ("RUNNING", "PENDING"))

        wait_until(has_ended, f"the accounting of job {job}")

    def forget(self):
        """Start the controller with no jobs, so that it also gives out their ids again."""
        with self.controller_away():
            for path in self.folder.glob("state/job_state*"):
                path.unlink()
        self.wait_idle()

    def add_sibling(self):
        """Form a federation with a cluster named `far`, whose one node is on gpu11."""
        conf = self.folder / "far/slurm.conf"
        (conf.parent / "state").mkdir(parents=True)
        lines = (self.folder / "slurm.conf").read_text().splitlines()
        dropped = ("ClusterName", "NodeName", "GresTypes", "ProctrackType", "TaskPlugin")
        lines = [line for line in lines if not line.startswith(dropped)]
        lines = [
            x if "munge" in x else x.replace(str(self.folder), str(conf.parent)) for x in lines
        ]
        lines += ["ClusterName=far", "SlurmctldPort=7817", "SlurmdPort=7818"]
        lines += ["ProctrackType=proctrack/linuxproc", "NodeName=gpu11 CPUs=8 RealMemory=16000"]
        conf.write_text("\n".join([*lines, ""]))
        conf.with_name("cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        self.manage("add", "cluster", "far")
        for host, *daemon in (["head", "slurmctld"], ["gpu11", "slurmd", "-N", "gpu11"]):
            self._daemon(host, "env", f"SLURM_CONF={conf}", *daemon)
        wait_until(lambda: "7817" in self.slurm("sacctmgr", "-nP", "list", "cluster"), "far")
        self.manage("add", "federation", "both", f"clusters={self.name},far")
        wait_until(lambda: "far:" in self.slurm("scontrol", "show", "federation"), "the federation")

"""A real sshd on the test's own hosts, and an `ssh` that knows their keys."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from support.meetings import await_listener
from support.processes import clean_env

SSHD = "/usr/sbin/sshd"


def serve_ssh(hosts, folder, keyless=(), **more):
    """Returns the variables for a launch. The hosts in `keyless` ask for a password."""
    key = folder / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    Path("/run/sshd").mkdir(exist_ok=True)
    for host in hosts.nodes:
        settings = {
            "HostKey": key,
            "AuthorizedKeysFile": os.devnull if host in keyless else f"{key}.pub",
            "StrictModes": "no",
            "PidFile": "none",
            "PermitRootLogin": "yes",
            "SetEnv": f"HOME={folder}",  # for no start-up file of this machine's
        }
        options = [f"-o{name}={value}" for name, value in (settings | more).items()]
        hosts.output(host, SSHD, "-f", os.devnull, *options)
        await_listener(hosts, host, 22)
    (folder / "known").write_text(f"* {Path(f'{key}.pub').read_text()}")
    config = f"Host first\nHostName gpu08\nHost *\nIdentityFile {key}\n"
    (folder / "config").write_text(f"{config}UserKnownHostsFile {folder}/known\n")
    command = shlex.join([shutil.which("ssh"), "-F", str(folder / "config")])
    (folder / "ssh").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (folder / "ssh").chmod(0o755)
    return {"PATH": f"{folder}:{clean_env()['PATH']}"}

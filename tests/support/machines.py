"""Machines made of Linux namespaces, on a network with no route out. It takes root, sshd and iproute2.

Each has its own processes (`ray stop` kills by name), host name, home and Ray folder. The first holds the bridge.
"""

import contextlib
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import psutil

from support import until

ADDRESSES = {"laptop": "10.77.0.1", "head": "10.77.0.10", "worker": "10.77.0.11"}
VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_OVERRIDE_RESOURCES": '{"CPU":1}',
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PIP_NO_INDEX": "1",
    "PIP_NO_BUILD_ISOLATION": "0",  # which pip reads as "do not isolate"
}
BOOT = """
hostname "$1"
mkdir -p /tmp/ray
mount --bind "$1/ray" /tmp/ray
mount --bind "$1/home" home
mount --bind passwd /etc/passwd
mount --bind hosts /etc/hosts
mount -t tmpfs -o size=512m shm /dev/shm
mount -t tmpfs run /run
mkdir /run/sshd
ip link set lo up
/usr/sbin/sshd -f "$PWD/sshd_config" -E "$PWD/$1/sshd.log"
touch "$1/up"
sleep infinity & wait
"""


class Machine:
    def __init__(self, folder, name):
        self.disk, self.home = folder / name / "home", folder / "home"  # seen from outside, and from inside
        self.study = self.disk / "study"  # where commands run
        for each in (self.study, folder / name / "ray"):
            each.mkdir(parents=True)
        apart = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
        self._process = subprocess.Popen([*apart, "bash", "-ec", BOOT, "boot", name], cwd=folder)
        until(lambda: (folder / name / "up").exists() or self._process.poll() is not None)
        (self.init,) = psutil.Process(self._process.pid).children()

    def command(self, line):
        variables = [f"{name}={value}" for name, value in VARIABLES.items()]
        variables += [f"HOME={self.home}", f"PATH={Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"]
        return [
            "nsenter",
            "--all",
            "-t",
            str(self.init.pid),
            "env",
            "-i",
            *variables,
            "bash",
            "-ec",
            f"cd ~/study; {line}",
        ]

    def run(self, line, check=True):
        done = subprocess.run(self.command(line), stdin=subprocess.DEVNULL, capture_output=True, text=True)
        print(f"$ {line}\n{done.stdout}{done.stderr}")
        assert not (check and done.returncode), line
        return done

    def lend_packages(self):
        """There is no index to install from, so the venv that cluster.yaml would make sees this one's packages."""
        venv.create(own := self.disk / "scalesweep/venv", symlinks=True)
        next(own.glob("lib/*/site-packages")).joinpath("lent.pth").write_text(sysconfig.get_path("purelib"))
        for name in ("pip", "ray", "mlflow"):
            body = Path(sys.executable).with_name(name).read_text().partition("\n")[2]
            (own / "bin" / name).write_text(f"#!{self.home}/scalesweep/venv/bin/python\n{body}")
            (own / "bin" / name).chmod(0o755)

    def close(self):
        self.init.kill()
        self._process.wait()


@contextlib.contextmanager
def network(folder):
    """Yields the machines by name. Root can log in to each with the key `folder / "key"`."""
    (folder / "home").mkdir()
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
    others = [line for line in Path("/etc/passwd").read_text().splitlines() if not line.startswith("root:")]
    (folder / "passwd").write_text("\n".join([f"root:*:0:0::{folder}/home:/bin/bash", *others, ""]))
    names = ADDRESSES | {"localhost": "127.0.0.1"}
    (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))
    variables = " ".join(f"'{name}={value}'" for name, value in VARIABLES.items())
    (folder / "sshd_config").write_text(
        f"HostKey {folder}/key\nAuthorizedKeysFile {folder}/key.pub\nStrictModes no\nPasswordAuthentication no\n"
        f"SetEnv {variables}\n"
    )
    with contextlib.ExitStack() as stack:
        machines = {name: stack.enter_context(contextlib.closing(Machine(folder, name))) for name in ADDRESSES}
        laptop = machines["laptop"]
        laptop.run("ip link add eth0 type bridge")
        for name, machine in machines.items():
            if machine is not laptop:
                cable = f"ip link add {name} up master eth0 type veth peer name eth0 netns {machine.init.pid}"
                subprocess.run(["nsenter", "--net", "-t", str(laptop.init.pid), *cable.split()], check=True)
                machine.lend_packages()
            machine.run(f"ip address add {ADDRESSES[name]}/24 dev eth0; ip link set eth0 up")
        yield machines

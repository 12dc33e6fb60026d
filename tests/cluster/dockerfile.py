"""Runs a Dockerfile's steps in a Debian root folder, so that the image can be checked without a Docker engine."""

import json
import shlex
import shutil
import socket
import ssl
import subprocess
from pathlib import Path
from string import Template

_SECONDS = 3600
_CERTIFICATES = "/etc/host-certificates.crt"
# The mounts exist only in the command's own namespace, and all its processes end with it.
_UNSHARE = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]
_MOUNT = 'mount --bind "$0" "$0" && mount -t proc proc "$0/proc" && mount -t tmpfs tmpfs "$0/dev/shm"'


def bootstrap(root):
    """Make the root that stands for `--build-arg BASE=debian:bookworm-slim`."""
    subprocess.run([*_UNSHARE, "debootstrap", "--variant=minbase", "bookworm", root], check=True, timeout=_SECONDS)
    # A package mirror may have a certificate that only this machine trusts.
    shutil.copy(ssl.get_default_verify_paths().cafile, f"{root}{_CERTIFICATES}")
    Path(root, "etc/hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()}\n")  # Docker adds this file.


def instructions(dockerfile):
    lines = [line for line in dockerfile.read_text().splitlines() if line.strip() and not line.startswith("#")]
    return [line.split(maxsplit=1) for line in "\n".join(lines).replace("\\\n", "").splitlines()]


class Image:
    def __init__(self, root):
        self.root, self.settings = Path(root), {}
        self.environment = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}

    def build(self, context, **arguments):
        for word, rest in instructions(context / "docker/Dockerfile"):
            if word == "ARG":
                name, default = shlex.split(rest)[0].split("=")
                arguments.setdefault(name, default)
            elif word == "ENV":
                self.environment |= dict(
                    each.split("=") for each in shlex.split(Template(rest).substitute(self.environment))
                )
            elif word == "COPY":
                *sources, target = rest.split()
                for source in sources:
                    self._copy(context / source, self.root / target.lstrip("/"))
            elif word == "RUN":
                # Compiling every module to bytecode would take most of the time.
                variables = arguments | self.environment | {"PIP_CERT": _CERTIFICATES, "PIP_COMPILE": "0"}
                command = self._command(_MOUNT, [], variables, ["/bin/sh", "-c", rest])
                subprocess.run(command, check=True, timeout=_SECONDS)
            else:
                assert word in ("FROM", "VOLUME", "USER", "WORKDIR", "ENTRYPOINT", "CMD"), f"{word} is not supported"
                self.settings[word] = json.loads(rest) if rest.startswith("[") else rest

    def run(self, *arguments, entrypoint=None):
        """Do what `docker run --read-only --network none --volume ...:/data` does."""
        folder = self.settings["WORKDIR"]
        writable = [f'mount --bind "$0{each}" "$0{each}"' for each in (*self.settings["VOLUME"], folder)]
        mounts = " && ".join([_MOUNT, *writable, 'mount -o remount,bind,ro "$0"', "ip link set lo up"])
        program = [entrypoint] if entrypoint else self.settings["ENTRYPOINT"]
        inside = ["env", f"--chdir={folder}", *program, *map(str, arguments or self.settings["CMD"])]
        command = self._command(mounts, [f"--userspec={self.settings['USER']}"], self.environment, inside, "--net")
        return subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS)

    def _command(self, mounts, chroot_options, variables, inside, *namespaces):
        environment = ["env", "-i", *(f"{name}={value}" for name, value in variables.items())]
        chroot = ["chroot", *chroot_options, self.root, *environment, *inside]
        return [*_UNSHARE, *namespaces, "sh", "-c", f'{mounts} && exec "$@"', self.root, *chroot]

    @staticmethod
    def _copy(source, target):
        if source.is_dir():
            shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            target.mkdir(exist_ok=True)
            shutil.copy(source, target)

"""Building the Dockerfile's targets with buildah, and running them, without a container engine."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from support.outside import ROOT, absent, program
from support.running import eventually, run, succeed

BASE, RELEASE = "python:3.11-slim-bookworm", "bookworm"
_PIP_MOUNTS = "/mnt/pip"


@dataclass
class Image:
    root: Path
    config: dict  # The built image's own: User, Env, Entrypoint, Cmd, Healthcheck and so on.

    def command(self, *arguments, entrypoint=None, env=(), volumes=()):
        """What starts it as the manifests do: as process 1, and with a read-only root.

        It shares this machine's network. `volumes` maps its paths to folders outside.
        """
        config = self.config
        variables = dict(pair.split("=", 1) for pair in config["Env"]) | dict(env)
        user, group = config["User"].split(":")
        # Without --dir, bwrap makes a mount point's parents private to root.
        mounts = [("--dir", path, "--bind", folder, path) for path, folder in dict(volumes).items()]
        return [
            *(program("bwrap"), "--unshare-pid", "--as-pid-1", "--bind", self.root, "/"),
            *("--dev", "/dev", "--proc", "/proc", "--ro-bind", "/sys", "/sys"),
            *("--perms", "1777", "--tmpfs", "/dev/shm"),
            *(word for mount in mounts for word in mount),
            *("--remount-ro", "/", "--chdir", config["WorkingDir"] or "/", "--clearenv"),
            *(word for pair in variables.items() for word in ("--setenv", *map(str, pair))),
            *("setpriv", "--reuid", user, "--regid", group, "--clear-groups", "--no-new-privs"),
            *(entrypoint or [*config["Entrypoint"], *map(str, arguments or config["Cmd"])]),
        ]

    def is_healthy(self, env):
        form, *check = self.config["Healthcheck"]["Test"]
        assert form == "CMD"
        code = run(*self.command(entrypoint=check, env=env)).returncode
        assert code in (0, 1)
        return code == 0

    @contextmanager
    def started(self, *arguments, **options):
        """The sandbox, which exits with the container's status, and the container's process 1."""
        command = self.command(*arguments, **options)
        with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as sandbox:
            eventually(sandbox.children)
            (first,) = sandbox.children()
            try:
                yield sandbox, first
            finally:
                with suppress(psutil.NoSuchProcess):
                    first.kill()


class Builder:
    """It keeps all of its storage in `folder`."""

    def __init__(self, folder):
        self._folder = folder
        storage = ["--root", folder / "storage", "--runroot", folder / "run"]
        self._buildah = [program("buildah"), "--storage-driver", "vfs", *storage]

    def buildah(self, *arguments):
        environment = os.environ | {"TMPDIR": str(self._folder)}
        return succeed(*self._buildah, *arguments, env=environment).strip()

    def add_base(self):
        """Debian with its own Python 3.11, under the name that the Dockerfile starts from."""
        container = self.buildah("from", "scratch")
        packages = "--include=python3,python3-venv,python-is-python3,ca-certificates"
        root = self.buildah("mount", container)
        succeed(program("debootstrap"), "--variant=minbase", packages, RELEASE, root, *_mirror())
        for package in Path(root).glob("var/cache/apt/archives/*.deb"):
            package.unlink()  # Each stage would copy them.
        self.buildah("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin", container)
        self.buildah("commit", "--rm", "--disable-compression", container, BASE)

    def build(self, *target):
        flags = ["--isolation", "chroot", "--pull-never", "--format", "docker", "--tag", "built"]
        self.buildah("bud", *flags, *self._pip_volumes(), *target, ROOT)
        config = json.loads(self.buildah("inspect", "--type", "image", "built"))["Docker"]["config"]
        container = self.buildah("from", "--pull-never", "built")
        return Image(Path(self.buildah("mount", container)), config)

    def _pip_volumes(self):
        """Flags that give a build this machine's pip settings, and the files that those name."""
        listed = succeed(sys.executable, "-m", "pip", "config", "list")
        found = re.findall(r"^(global|install|:env:)\.([\w-]+)=(.*)", listed, re.MULTILINE)
        found.sort(key=lambda each: each[0] == ":env:")  # Variables override files.
        lines, paths = ["[global]"], set()
        for key, value in {key: ast.literal_eval(value) for _, key, value in found}.items():
            words = value.split()
            for number, word in enumerate(words):
                if (path := Path(word.removeprefix("file://"))).is_absolute() and path.exists():
                    # An index links to files beside itself.
                    paths.add(path.parent if key.endswith("index-url") else path)
                    words[number] = word.replace(str(path), f"{_PIP_MOUNTS}{path}", 1)
            lines.append(f"{key} = {' '.join(words)}")
        (settings := self._folder / "pip.conf").write_text("\n".join(lines))
        mounts = [f"{settings}:/etc/pip.conf", *(f"{p}:{_PIP_MOUNTS}{p}" for p in sorted(paths))]
        return [f"--volume={mount}:ro" for mount in mounts]


@contextmanager
def building(folder):
    """A `Builder` that has the base image. `folder` is removed at the end, since it takes GBs."""
    if sys.platform != "linux" or os.geteuid() != 0:
        absent("needs root on Linux, to build and run an image")
    program("bwrap")
    try:
        builder = Builder(folder)
        builder.add_base()
        yield builder
    finally:
        shutil.rmtree(folder)


def _mirror():
    """The one that apt has for the release, if any. Otherwise debootstrap takes its default."""
    if shutil.which("apt-get") is None:
        return []
    query = ["--no-release-info", "--format", "$(REPO_URI)", f"Release: {RELEASE}"]
    return succeed("apt-get", "indextargets", *query).split()[:1]

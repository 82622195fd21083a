"""Runs a Dockerfile without Docker: its own commands, each stage in a sandbox in which only /opt can be written.

The host's system and a given Python stand in for the base image.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

# What pip needs to reach this host's package index.
_FOR_PIP = re.compile(r"PIP_(?!FIND_LINKS)\w+|SSL_CERT_\w+|(HTTPS?|NO)_PROXY", re.IGNORECASE)


@dataclass
class Stage:
    opt: Path
    env: dict = field(default_factory=lambda: {"PATH": "/usr/local/bin:/usr/bin:/bin"})
    settings: dict = field(default_factory=lambda: {"WORKDIR": "/", "USER": "0:0"})

    def path(self, inside):
        return self.opt / Path(self.settings["WORKDIR"], inside).relative_to("/opt")


class Builder:
    def __init__(self, root, directory, bwrap, python):
        self._root, self._directory, self._bwrap = root, directory, bwrap
        self._python = Path(python).resolve().parents[1]
        text = re.sub(r"\\\n|^#.*", "", (root / "Dockerfile").read_text(), flags=re.MULTILINE)
        parts = re.split(r"^FROM (\S+) AS (\S+)$", text, flags=re.MULTILINE)[1:]
        self.recipes = {name: (base, body) for base, name, body in zip(*[iter(parts)] * 3, strict=True)}
        self._built = {}

    def build(self, name):
        if name not in self._built:
            base, body = self.recipes[name]
            stage = Stage(self._directory / name)
            if base in self.recipes:
                parent = self.build(base)
                stage.env, stage.settings = dict(parent.env), dict(parent.settings)
                _copy(parent.opt, stage.opt)
            stage.opt.mkdir(exist_ok=True)
            for instruction, rest in re.findall(r"^(\w+) (.*)", body, flags=re.MULTILINE):
                self._apply(stage, instruction, rest)
            self._built[name] = stage
        return self._built[name]

    def run(self, stage, script, environment=()):
        """Runs a script as a container would be: as the image's user, on a read-only root, with only loopback."""
        user, group = stage.settings["USER"].split(":")
        options = ["--ro-bind", stage.opt, "/opt", "--unshare-net", "--uid", user, "--gid", group, "--remount-ro", "/"]
        return self._sandboxed(stage, options, script, stage.env | dict(environment))

    def command(self, stage, instruction):
        return shlex.join(json.loads(re.search(r"\[.*\]", stage.settings[instruction])[0]))

    def _apply(self, stage, instruction, rest):
        if instruction == "ENV":
            stage.env |= dict(pair.replace("$PATH", stage.env["PATH"]).split("=", 1) for pair in rest.split())
        elif instruction == "COPY":
            self._copy_in(stage, *rest.split())
        elif instruction == "RUN":
            env = {name: value for name, value in os.environ.items() if _FOR_PIP.fullmatch(name)} | stage.env
            result = self._sandboxed(stage, ["--bind", stage.opt, "/opt", "--tmpfs", "/tmp"], rest, env)
            assert result.returncode == 0, f"RUN {rest}\n{result.stdout}{result.stderr}"
        else:
            assert instruction in ("WORKDIR", "USER", "EXPOSE", "HEALTHCHECK", "ENTRYPOINT")
            stage.settings[instruction] = rest
            if instruction == "WORKDIR":
                stage.path(".").mkdir(parents=True, exist_ok=True)

    def _copy_in(self, stage, *words):
        *sources, target = words
        if sources[0].startswith("--from="):
            paths = [self.build(sources[0].removeprefix("--from=")).path(source) for source in sources[1:]]
        else:
            kept = [line[1:] for line in (self._root / ".dockerignore").read_text().split() if line[0] == "!"]
            assert all(any(Path(source).is_relative_to(each) for each in kept) for source in sources), sources
            paths = [self._root / source for source in sources]
        for path in paths:
            if path.is_dir():
                _copy(path, stage.path(target), shutil.copy2 if path.is_relative_to(self._root) else os.link)
            else:
                stage.path(target).mkdir(parents=True, exist_ok=True)
                shutil.copy(path, stage.path(target))

    def _sandboxed(self, stage, options, script, env):
        command = [
            self._bwrap,
            "--unshare-user",
            "--unshare-pid",
            "--die-with-parent",
            "--dev",
            "/dev",
            "--proc",
            "/proc",
        ]
        for directory in "/usr", "/bin", "/lib", "/lib64", "/etc", "/sys":
            command += ["--ro-bind-try", directory, directory]
        command += ["--ro-bind", self._python, "/usr/local", *options, "--chdir", stage.settings["WORKDIR"]]
        return subprocess.run(
            [*command, "/bin/sh", "-ec", script], env=env, capture_output=True, text=True, timeout=1500
        )


def _copy(source, target, copy_file=os.link):
    shutil.copytree(source, target, symlinks=True, copy_function=copy_file, dirs_exist_ok=True)

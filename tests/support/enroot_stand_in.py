"""A stand-in for enroot and pyxis, written from their documentation and source. It is run as `enroot` and as `srun`.

It follows them in which variables reach a container, in mounts and the working directory, in when an image is unpacked
and removed, and in the NVIDIA hook. It makes no squashfs: an image file only names a folder that `import` has filled.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

STATE = Path(__file__).parent
SYSTEM_MOUNTS = ("/proc", "/sys", "/dev", "/etc/hosts")
TOOLS = "/usr/sbin:/usr/bin:/sbin:/bin"


def data_path():
    """Each host has its own, as on a local disk."""
    folder = Path(os.environ.get("ENROOT_DATA_PATH") or STATE / "data" / socket.gethostname())
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def import_image(uri, output):
    host, path, digest = re.fullmatch(r"docker://(.+)#(.+):(sha256:\w+)", uri).groups()
    image, root = f"{host}/{path}@{digest}", STATE / "roots" / digest.removeprefix("sha256:")
    output_of("podman", "pull", "--quiet", "--tls-verify=false", image)
    if not root.exists():
        root.mkdir(parents=True)
        output_of("cp", "--archive", f"{output_of('podman', 'image', 'mount', image)}/.", root)
        output_of("podman", "image", "unmount", image)
        (root / "etc/hosts").touch()
    variables = json.loads(output_of("podman", "image", "inspect", "--format={{json .Config.Env}}", image)) or []
    environment = {"PATH": TOOLS} | dict(variable.split("=", 1) for variable in variables)
    Path(output).write_text(json.dumps({"root": str(root), "environment": environment}))


def create(name, image):
    (data_path() / name).mkdir()
    shutil.copy(image, data_path() / name / "image")
    with (STATE / "unpacked").open("a") as log:
        print(socket.gethostname(), file=log)


def find(name_or_file):
    if not Path(name_or_file).is_file():
        return json.loads((data_path() / name_or_file / "image").read_text())
    if not shutil.which("squashfuse"):
        sys.exit("[ERROR] Command not found: squashfuse")
    return json.loads(Path(name_or_file).read_text())


def nvidia_hook(container_environment):
    """enroot's own environment overrides the container's."""
    devices = (container_environment | os.environ).get("NVIDIA_VISIBLE_DEVICES") or "void"
    if devices != "void" and not shutil.which("nvidia-container-cli"):
        sys.exit("[ERROR] Command not found: nvidia-container-cli")


def run_inside(image, mounts, environment, workdir, command):
    """`mounts` holds (source, target, is_read_only). The root is read-only, and /tmp is new."""
    top = STATE / "mount-point"
    root = f"{top}/root"
    steps = [
        ["mount", "-t", "tmpfs", "tmpfs", top],
        ["mkdir", root, top / "upper", top / "work"],
        [
            "mount",
            "-t",
            "overlay",
            "-o",
            f"lowerdir={image['root']},upperdir={top}/upper,workdir={top}/work",
            "x",
            root,
        ],
        ["mount", "-t", "tmpfs", "tmpfs", f"{root}/tmp"],
        *(["mount", "--rbind", path, root + path] for path in SYSTEM_MOUNTS),
    ]
    for source, target, is_read_only in mounts:
        steps.append(["mkdir", "-p", root + target])
        steps.append(["mount", "--rbind", *(["--read-only"] if is_read_only else []), source, root + target])
    steps.append(["mount", "-o", "remount,bind,ro", root])
    script = "".join(f"PATH={TOOLS} {shlex.join(map(str, step))}\n" for step in steps)
    script += f'exec /usr/bin/unshare --root={root} --wd={shlex.quote(workdir)} "$@"'
    as_user = ["--map-current-user", "--keep-caps"] if os.getuid() else []
    unshare = ["/usr/bin/unshare", *as_user, "--mount", "/bin/sh", "-ec", script, "sh"]
    return subprocess.run([*unshare, *command], env=environment).returncode


def start(options):
    image = find(options.root)
    environment = dict(image["environment"])
    for variable in options.env:
        name, has_value, value = variable.partition("=")
        environment[name] = value if has_value else os.environ.get(name, "")
    nvidia_hook(environment)
    fstab = [mount.split(":") for mount in options.mount]
    mounts = [(source, target, "ro" in flags.split(",")) for source, target, _, flags in fstab]
    return run_inside(image, mounts, environment, "/", options.command)


def enroot(verb, *arguments):
    parser = argparse.ArgumentParser(prog=f"enroot {verb}", allow_abbrev=False)
    if verb == "import":
        parser.add_argument("--output", required=True)
        parser.add_argument("uri")
        import_image(**vars(parser.parse_args(arguments)))
    elif verb == "create":
        parser.add_argument("--name", required=True)
        parser.add_argument("image")
        create(**vars(parser.parse_args(arguments)))
    elif verb == "list":
        print(*sorted(path.name for path in data_path().iterdir()), sep="\n")
    elif verb == "remove":
        parser.add_argument("--force", action="store_true", required=True)
        parser.add_argument("name")
        shutil.rmtree(data_path() / parser.parse_args(arguments).name)
    elif verb == "start":
        parser.add_argument("--mount", action="append", default=[])
        parser.add_argument("--env", action="append", default=[])
        parser.add_argument("root")
        parser.add_argument("command", nargs=argparse.REMAINDER)
        sys.exit(start(parser.parse_args(arguments)))
    else:
        sys.exit(f"enroot has no command {verb}")


def srun(*arguments):
    """Hands pyxis's options to each task, and the rest to the real srun."""
    first_word = next(index for index, word in enumerate(arguments) if not word.startswith("-"))
    options, command = arguments[:first_word], arguments[first_word:]
    of_pyxis = [option for option in options if "-container-" in option.partition("=")[0]]
    if of_pyxis:
        command = [sys.executable, "-I", __file__, "task", *of_pyxis, *command]
    os.execv("/usr/bin/srun", ["srun", *(option for option in options if option not in of_pyxis), *command])


def task(*arguments):
    """What pyxis does on each node. The task keeps all its variables, but the image's win unless they are named."""
    parser = argparse.ArgumentParser(prog="pyxis", allow_abbrev=False)
    for name in ("image", "name", "workdir", "mounts", "env"):
        parser.add_argument(f"--container-{name}", dest=name, default="")
    parser.add_argument("--no-container-mount-home", action="store_true")
    parser.add_argument("--no-container-entrypoint", action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args(arguments)

    os.environ.pop("ENROOT_DATA_PATH", None)
    name = f"pyxis_{options.name or os.environ['SLURM_JOB_ID'] + '.' + os.environ['SLURM_STEP_ID']}"
    if not (data_path() / name).exists():
        create(name, options.image)
    try:
        image = find(name)
        named = {name: value for name, value in os.environ.items() if name in options.env.split(",")}
        nvidia_hook(image["environment"] | named)
        fields = [mount.split(":") for mount in options.mounts.split(",") if mount]
        mounts = [(source, target, flags == ["ro"]) for source, target, *flags in fields]
        environment = os.environ | image["environment"] | named
        sys.exit(run_inside(image, mounts, environment, options.workdir or "/", options.command))
    finally:
        if not options.name:
            shutil.rmtree(data_path() / name)


if __name__ == "__main__":
    {"enroot": enroot, "srun": srun, "task": task}[sys.argv[1]](*sys.argv[2:])

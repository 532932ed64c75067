#!/usr/bin/env bash
# A private Podman, Docker and registry for the tests, with a Debian base image. It needs root on Debian.
#
#   lab.sh install      the packages, Apptainer, Singularity, and the base image's files
#   lab.sh up DIR       starts everything, and writes the variables that reach it to DIR/env
#   lab.sh down DIR
#
# The registry listens on loopback. Docker gets no bridge, and leaves iptables and forwarding alone.
# The registry keeps its port and its images from one start to the next, so that the stacks are built once.
set -euo pipefail

kept=${XDG_CACHE_HOME:-$HOME/.cache}/qualify-lab

fetch_unless_installed() {
  local program=$1 package=$2 conda
  if command -v "$program" >/dev/null || [ -x "$kept/$program/bin/$program" ]; then return; fi
  conda=$(command -v micromamba mamba conda | head -n 1) || true
  [ -n "$conda" ] || { echo "Debian 12 has no $package. Install it, or micromamba to fetch it." >&2; exit 1; }
  "$conda" create --quiet --yes --prefix "$kept/$program" --channel conda-forge "$package"
}

install() {
  local packages=(podman runc docker.io docker-registry debootstrap)
  if ! dpkg --status "${packages[@]}" >/dev/null 2>&1; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${packages[@]}" >/dev/null
  fi
  mkdir -p "$kept"
  fetch_unless_installed apptainer apptainer
  fetch_unless_installed singularity singularityce
  if [ ! -f "$kept/base.tar" ]; then
    rm -rf "$kept/rootfs"
    unshare --mount debootstrap --variant=minbase --include=python3,python3-dev,g++ bookworm "$kept/rootfs" >/dev/null
    tar -C "$kept/rootfs" --exclude='./var/cache/apt/*' --exclude='./usr/share/doc' -cf "$kept/base.partial" .
    mv "$kept/base.partial" "$kept/base.tar"
    rm -rf "$kept/rootfs"
  fi
}

wait_until() {
  for _ in $(seq 200); do "$@" >/dev/null 2>&1 && return; sleep 0.2; done
  echo "Gave up waiting for: $*" >&2
  return 1
}

free_port() { python3 -c 'import socket, sys; print(socket.create_server(("127.0.0.1", int(sys.argv[1]))).getsockname()[1])' "$1"; }

up() {
  mkdir -p "$lab/bin" "$lab/docker-client"
  echo "{}" >"$lab/docker-client/config.json"
  local port files
  port=$(free_port "$(cat "$kept/registry.port" 2>/dev/null)" 2>/dev/null || free_port 0)
  echo "$port" >"$kept/registry.port"
  files=$(ulimit -Hn)

  # runc, since crun refuses hybrid cgroups; and limits that a root without CAP_SYS_RESOURCE can set.
  cat >"$lab/containers.conf" <<END
[containers]
default_ulimits = ["nofile=$files:$files", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
tmp_dir = "$lab/podman/tmp"
END
  cat >"$lab/storage.conf" <<END
[storage]
driver = "overlay"
graphroot = "$lab/podman/graph"
runroot = "$lab/podman/run"
END
  cat >"$lab/registry.yaml" <<END
version: 0.1
log: {level: error}
http: {addr: "127.0.0.1:$port"}
storage: {filesystem: {rootdirectory: "$kept/registry"}}
END
  echo "{\"deprecated-key-path\": \"$lab/docker-key.json\"}" >"$lab/docker.json"
  ln -sf /usr/bin/docker "$lab/bin/docker"  # Debian's client, which needs no buildx
  if [ -d "$kept/apptainer" ]; then ln -sf "$kept"/apptainer/bin/{apptainer,*squashfs} "$lab/bin"; fi
  if [ -d "$kept/singularity" ]; then ln -sf "$kept/singularity/bin/singularity" "$lab/bin"; fi
  cat >"$lab/env" <<END
PATH=$lab/bin:$PATH
CONTAINERS_CONF=$lab/containers.conf
CONTAINERS_STORAGE_CONF=$lab/storage.conf
DOCKER_HOST=unix://$lab/docker.sock
DOCKER_CONFIG=$lab/docker-client
APPTAINER_CACHEDIR=$lab/apptainer
APPTAINER_NO_PRIVS=1
SINGULARITY_CACHEDIR=$lab/singularity
SINGULARITY_NO_PRIVS=1
LAB_REGISTRY=127.0.0.1:$port
END
  load_env

  setsid docker-registry serve "$lab/registry.yaml" </dev/null >"$lab/registry.log" 2>&1 &
  echo $! >"$lab/registry.pid"
  setsid unshare --mount sh -c 'mount -t tmpfs tmpfs /run && mount --make-rshared / && exec "$@"' sh \
    dockerd --config-file="$lab/docker.json" --host="$DOCKER_HOST" --data-root="$lab/docker" \
    --exec-root="$lab/x" --pidfile="$lab/dockerd.own-pid" \
    --bridge=none --iptables=false --ip6tables=false --ip-forward=false --ip-masq=false \
    </dev/null >"$lab/docker.log" 2>&1 &
  echo $! >"$lab/docker.pid"

  if [ ! -d "$kept/registry/docker/registry/v2/repositories/base/_manifests" ]; then
    podman import --quiet "$kept/base.tar" "$LAB_REGISTRY/base:bookworm" >/dev/null
    podman push --quiet --tls-verify=false "$LAB_REGISTRY/base:bookworm"
  fi
  wait_until docker info
}

load_env() {
  local line
  while read -r line; do export "${line?}"; done <"$lab/env"
}

down() {
  load_env
  podman rm --all --force >/dev/null || true
  local file pid
  for file in "$lab"/*.pid; do
    pid=$(cat "$file")
    kill "$pid" 2>/dev/null || true
    wait_until test ! -e "/proc/$pid/cwd" || true
    rm "$file"
  done
  umount "$lab/podman/graph/overlay" 2>/dev/null || true
}

case ${1-} in
  install) install ;;
  up | down) lab=$(realpath -m "$2") && "$1" ;;
  *) sed -n '2,9s/^# \?//p' "$0" >&2 && exit 2 ;;
esac

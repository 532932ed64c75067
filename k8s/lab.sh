#!/usr/bin/env bash
# A real two-node Kubernetes for the tests, each host in a network namespace of its own. It needs root on Debian.
#
#   lab.sh install
#   lab.sh up DIR REGISTRY        REGISTRY is on this machine's loopback, and the nodes pull from it by that name
#   lab.sh kill-api DIR
#   lab.sh start-api DIR
#   lab.sh kill-node DIR NODE     as if its power were cut
#   lab.sh start-node DIR NODE
#   lab.sh down DIR
#
# DIR/admin.yaml reaches the API server through a port on loopback. DIR/bin holds kubectl.
set -euo pipefail

tools=${XDG_CACHE_HOME:-$HOME/.cache}/qualify-lab/kubernetes
PATH=$tools/cluster/bin:$tools/dns/bin:$PATH
self=$(realpath "$0")
head=10.78.0.1
service=10.96.0.1 # where pods look for the API server. With no kube-proxy, it really listens there
nodes=(n1 n2)
controllers=(cpu cpuacct cpuset memory devices freezer blkio pids systemd)

install() {
  local packages=(containerd runc containernetworking-plugins iptables iproute2 busybox-static socat openssl)
  if ! dpkg --status "${packages[@]}" >/dev/null 2>&1; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${packages[@]}" >/dev/null
  fi
  [ -x "$tools/cluster/bin/kubelet" ] || from_conda_forge cluster kubernetes-{server,node,client}=1.34 etcd
  [ -x "$tools/dns/bin/coredns" ] || from_conda_forge dns coredns
}

from_conda_forge() {
  local conda
  conda=$(command -v micromamba mamba conda | head -n 1) || true
  [ -n "$conda" ] || { echo "Debian 12 has no kubelet. Install micromamba to fetch it." >&2; exit 1; }
  "$conda" create --quiet --yes --prefix "$tools/$1" --channel conda-forge "${@:2}"
}

namespace() { echo "qualify-$(cksum <<<"$lab" | cut -d' ' -f1)-$1"; }

start() {
  setsid "${@:2}" </dev/null >>"$lab/log/$1.log" 2>&1 &
  echo $! >"$lab/pid/$1"
}

start_on_head() { start "$1" nsenter --net="/run/netns/$(namespace head)" "${@:2}"; }

stop() {
  local pid
  pid=$(cat "$lab/pid/$1")
  kill -KILL -- "-$pid" 2>/dev/null || true
  rm "$lab/pid/$1"
}

wait_until() {
  for _ in $(seq 300); do "$@" >/dev/null 2>&1 && return; sleep 0.4; done
  echo "Gave up waiting for: $*. See $lab/log." >&2
  return 1
}

network() {
  local hub node own other
  hub=$(namespace head)
  ip netns add "$hub"
  ip -n "$hub" link set lo up
  ip -n "$hub" address add $service/32 dev lo
  ip -n "$hub" link add switch type bridge
  ip -n "$hub" address add $head/24 dev switch
  ip -n "$hub" link set switch up
  for own in "${nodes[@]#n}"; do
    node=$(namespace "n$own")
    ip netns add "$node"
    ip -n "$hub" link add "port$own" type veth peer name eth0 netns "$node"
    ip -n "$hub" link set "port$own" master switch up
    ip -n "$hub" route add "10.79.$own.0/24" via "10.78.0.1$own"
    ip -n "$node" address add "10.78.0.1$own/24" dev eth0
    ip -n "$node" link set eth0 up
    ip -n "$node" link set lo up
    ip -n "$node" route add $service/32 via $head
    for other in "${nodes[@]#n}"; do
      [ "$other" = "$own" ] || ip -n "$node" route add "10.79.$other.0/24" via "10.78.0.1$other"
    done
  done
}

# Each is two relays, joined by a socket file that both network namespaces can see.
bridges() {
  start_on_head api-inner socat "UNIX-LISTEN:$lab/api.sock,fork" "TCP:$head:443,nodelay"
  start api-outer socat "TCP-LISTEN:$1,bind=127.0.0.1,fork,reuseaddr,nodelay" "UNIX-CONNECT:$lab/api.sock"
  start registry-outer socat -b 262144 "UNIX-LISTEN:$lab/registry.sock,fork" "TCP:$(cat "$lab/registry")"
  start_on_head registry-inner socat -b 262144 "TCP-LISTEN:5000,bind=$head,fork" "UNIX-CONNECT:$lab/registry.sock"
}

credentials() {
  local token name
  token=$(openssl rand -hex 16)
  echo "$token,admin,1,system:masters" >"$lab/tokens.csv"
  openssl genrsa -out "$lab/accounts.key" 2048 2>/dev/null
  openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=lab -keyout "$lab/api.key" -out "$lab/api.crt" \
    -addext "subjectAltName=IP:$head,IP:$service,IP:127.0.0.1" 2>/dev/null
  for name in "admin=127.0.0.1:$1" "inner=$head"; do
    cat >"$lab/${name%=*}.yaml" <<END
apiVersion: v1
kind: Config
current-context: lab
contexts: [{name: lab, context: {cluster: lab, user: lab}}]
clusters: [{name: lab, cluster: {server: "https://${name#*=}", certificate-authority: $lab/api.crt}}]
users: [{name: lab, user: {token: "$token"}}]
END
  done
}

start-api() {
  start_on_head api kube-apiserver --etcd-servers=http://127.0.0.1:2379 --secure-port=443 --advertise-address=$head \
    --tls-cert-file="$lab/api.crt" --tls-private-key-file="$lab/api.key" --token-auth-file="$lab/tokens.csv" \
    --authorization-mode=RBAC --service-account-issuer=lab --service-account-key-file="$lab/accounts.key" \
    --service-account-signing-key-file="$lab/accounts.key" --service-cluster-ip-range=10.96.0.0/24 \
    --kubelet-preferred-address-types=InternalIP
  wait_until kubectl get --raw /readyz
}

kill-api() { stop api; }

control_plane() {
  local client=(--kubeconfig="$lab/inner.yaml" --leader-elect=false --secure-port=0)
  start_on_head etcd etcd --data-dir="$lab/etcd" --listen-peer-urls=http://127.0.0.1:2380 \
    --listen-client-urls=http://127.0.0.1:2379 --advertise-client-urls=http://127.0.0.1:2379
  start-api
  start_on_head controllers kube-controller-manager "${client[@]}" --root-ca-file="$lab/api.crt" \
    --service-account-private-key-file="$lab/accounts.key" --node-monitor-grace-period=30s --node-monitor-period=2s
  start_on_head scheduler kube-scheduler "${client[@]}"
  cat >"$lab/Corefile" <<END
.:53 {
  bind $head
  kubernetes cluster.local in-addr.arpa ip6.arpa {
    kubeconfig $lab/inner.yaml lab
    ttl 1
  }
}
END
  start_on_head dns coredns -conf "$lab/Corefile"
}

# Every pod needs one, and containerd's own is on the internet.
pause_image() {
  mkdir "$lab/pause"
  tar -C /bin -cf "$lab/pause/layer.tar" busybox
  cat >"$lab/pause/config.json" <<END
{"os": "linux", "architecture": "$(dpkg --print-architecture)", "config": {"Entrypoint": ["/busybox", "sleep", "inf"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <"$lab/pause/layer.tar" | cut -d' ' -f1)"]}}
END
  echo '[{"Config": "config.json", "RepoTags": ["localhost/pause:1"], "Layers": ["layer.tar"]}]' >"$lab/pause/manifest.json"
  tar -C "$lab/pause" -cf "$lab/pause.tar" config.json layer.tar manifest.json
}

configure_node() {
  mkdir -p "$lab/$1"/{lib,log,cni,sysctl}
  cat >"$lab/$1/cni/pods.conflist" <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "pods", "isDefaultGateway": true,
  "ipMasq": false, "ipam": {"type": "host-local", "subnet": "10.79.${1#n}.0/24"}}]}
END
  # Without CAP_SYS_RESOURCE, neither daemon may lower a score for the out-of-memory killer or raise a limit.
  cat >"$lab/$1/containerd.toml" <<END
version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "/var/lib/containerd/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
conf_dir = "$lab/$1/cni"
[plugins."io.containerd.grpc.v1.cri".registry]
config_path = "$lab/$1/registries"
END
  mkdir -p "$lab/$1/registries/$(cat "$lab/registry")"
  printf 'server = "%s"\n[host."%s"]\n' "http://$head:5000"{,} >"$lab/$1/registries/$(cat "$lab/registry")/hosts.toml"
  # The kubelet's API is open to all, which is safe only inside these namespaces.
  cat >"$lab/$1/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
volumePluginDir: /var/lib/kubelet/volumeplugins
clusterDNS: [$head]
clusterDomain: cluster.local
resolvConf: ""
makeIPTablesUtilChains: false
protectKernelDefaults: true
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
maxOpenFiles: 0
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 0%, nodefs.available: 0%, imagefs.available: 0%}
nodeStatusUpdateFrequency: 2s
END
}

# A child of our own control group becomes the node's root. Ending this one process ends all its pods and mounts.
enter-node() {
  local controller key group
  for controller in "${controllers[@]}" unified; do
    key=${controller/systemd/name=systemd}
    group=/sys/fs/cgroup/$controller$(awk -F: -v key="${key/unified/}" '$2 == key {print $3}' /proc/self/cgroup)
    mkdir -p "$group/$(namespace "$1")"
    echo "$group/$(namespace "$1")" >>"$lab/$1/cgroups"
    if [ "$controller" = cpuset ]; then cp "$group"/cpuset.{cpus,mems} "$group/$(namespace "$1")"; fi
    echo $$ >"$group/$(namespace "$1")/cgroup.procs"
  done
  exec nsenter --net="/run/netns/$(namespace "$1")" \
    unshare --mount --uts --cgroup --pid --kill-child --mount-proc "$self" be-node "$lab" "$1"
}

be-node() {
  local controller setting
  hostname "$1"
  cd "$lab/$1"
  mount -t tmpfs tmpfs /sys/fs/cgroup
  for controller in "${controllers[@]}"; do
    mkdir "/sys/fs/cgroup/$controller"
    mount -t cgroup -o "${controller/systemd/none,name=systemd}" cgroup "/sys/fs/cgroup/$controller"
  done
  mount -t tmpfs tmpfs /run
  mount --bind lib /var/lib
  mount --bind log /var/log
  # The kubelet would set these for the whole machine, unless they already read as it wants them.
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    echo "${setting#*=}" >"sysctl/${setting##*/}"
    mount --bind "sysctl/${setting##*/}" "/proc/sys/${setting%=*}"
  done
  mount --make-rshared /
  containerd --config=containerd.toml &
  wait_until ctr --namespace=k8s.io images import "$lab/pause.tar"
  kubelet --config=kubelet.yaml --kubeconfig="$lab/inner.yaml" --node-ip="10.78.0.1${1#n}" &
  wait
}

is_ready() { [ "$(kubectl get node "$1" --output='jsonpath={.status.conditions[?(@.type=="Ready")].status}{.spec.taints}')" = True ]; }

start-node() {
  start "$1" "$self" enter-node "$lab" "$1"
  wait_until is_ready "$1"
}

remove_cgroups() {
  local group
  while read -r group; do
    [ ! -d "$group" ] || find "$group" -depth -type d -exec rmdir {} + || return 1
  done <"$lab/$1/cgroups"
}

kill-node() {
  stop "$1"
  wait_until remove_cgroups "$1"
}

up() {
  [ -d /sys/fs/cgroup/memory ] || { echo "The nodes are set up for cgroups version 1, which is not mounted." >&2; exit 1; }
  local port node
  port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
  mkdir -p "$lab"/{bin,log,pid}
  echo "$1" >"$lab/registry"
  echo "KUBECONFIG=$KUBECONFIG" >"$lab/env"
  ln -s "$tools/cluster/bin/kubectl" "$lab/bin"
  network
  credentials "$port"
  bridges "$port"
  pause_image
  control_plane
  for node in "${nodes[@]}"; do
    configure_node "$node"
    start "$node" "$self" enter-node "$lab" "$node"
  done
  for node in "${nodes[@]}"; do wait_until is_ready "$node"; done
}

down() {
  local name
  for name in "${nodes[@]}"; do [ ! -f "$lab/pid/$name" ] || kill-node "$name"; done
  for name in "$lab"/pid/*; do [ ! -f "$name" ] || stop "${name##*/}"; done
  for name in head "${nodes[@]}"; do ip netns delete "$(namespace "$name")" 2>/dev/null || true; done
}

case ${1-} in
  install) install ;;
  up | down | kill-api | start-api | kill-node | start-node | enter-node | be-node)
    lab=$(realpath -m "$2")
    export KUBECONFIG=$lab/admin.yaml
    "$1" "${@:3}"
    ;;
  *) sed -n '2,12s/^# \?//p' "$0" >&2 && exit 2 ;;
esac

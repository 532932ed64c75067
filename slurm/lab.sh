#!/usr/bin/env bash
# A real two-node Slurm for the tests, each host in a network namespace of its own. It needs root on Debian.
#
#   lab.sh install
#   lab.sh up DIR [accounting]    DIR/bin then holds the clients, and DIR/env the variables that reach them
#   lab.sh kill-node DIR NODE     as if its power were cut
#   lab.sh start-node DIR NODE
#   lab.sh run-as DIR USER CMD... on the head, which has no other network. The cluster knows root and nobody
#   lab.sh relay DIR ADDRESS      lets the head reach a port of this machine's loopback, at the same address
#   lab.sh down DIR
#
# The nodes n1 and n2 each claim two GPUs that are not real. They cannot see into DIR/login-only.
set -euo pipefail

subnet=10.77.0
nodes=(n1 n2)

install() {
  local packages=(slurmctld slurmd slurmdbd slurm-client munge mariadb-server iproute2 socat)
  if ! dpkg --status "${packages[@]}" >/dev/null 2>&1; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${packages[@]}" >/dev/null
  fi
}

namespace() { echo "qualify-$(cksum <<<"$lab" | cut -d' ' -f1)-$1"; }

# start NAME HOST COMMAND... runs a daemon. Not by `ip netns exec`, which hides the cgroups that containers need.
start() {
  local name=$1 host=$2
  shift 2
  setsid nsenter --net="/run/netns/$(namespace "$host")" unshare --mount --uts sh -ec '
    hostname "$1"
    mount --bind "$2/hosts" /etc/hosts
    mount -t tmpfs tmpfs "$2/login-only"
    shift 2
    exec "$@"' sh "$host" "$lab" "$@" </dev/null >>"$lab/log/$name.log" 2>&1 &
}

wait_until() {
  for _ in $(seq 300); do "$@" >/dev/null 2>&1 && return; sleep 0.2; done
  echo "Gave up waiting for: $*. See $lab/log." >&2
  return 1
}

network() {
  local head number node
  head=$(namespace head)
  printf '127.0.0.1 localhost\n%s.1 head\n' $subnet >"$lab/hosts"
  ip netns add "$head"
  ip -n "$head" link set lo up
  ip -n "$head" link add switch type bridge
  ip -n "$head" address add $subnet.1/24 dev switch
  ip -n "$head" link set switch up
  for number in "${!nodes[@]}"; do
    node=$(namespace "${nodes[number]}")
    echo "$subnet.1$number ${nodes[number]}" >>"$lab/hosts"
    ip netns add "$node"
    ip -n "$head" link add "port$number" type veth peer name eth0 netns "$node"
    ip -n "$head" link set "port$number" master switch up
    ip -n "$node" address add "$subnet.1$number/24" dev eth0
    ip -n "$node" link set eth0 up
    ip -n "$node" link set lo up
  done
}

# The clients enter the head's namespace by themselves, so the runner keeps this machine's network. Each notes its call.
# On a host of the cluster they are the plain programs.
clients() {
  local client
  for client in sbatch squeue sinfo scancel sacct scontrol sacctmgr; do
    cat >"$lab/bin/$client" <<END
#!/bin/sh
[ "\$(readlink /proc/self/ns/net)" = "$(readlink /proc/self/ns/net)" ] || exec /usr/bin/$client "\$@"
echo "$client \$*" >>"$lab/calls"
exec nsenter --net="/run/netns/$(namespace head)" /usr/bin/$client "\$@"
END
    chmod +x "$lab/bin/$client"
  done
  printf '%s\n' "PATH=$lab/bin:$PATH" "SLURM_CONF=$SLURM_CONF" >"$lab/env"
}

# Short waits throughout. A job is forgotten seconds after it ends, as it is minutes after on a real site.
configure() {
  mknod "$lab/gpu0" c 1 3
  mknod "$lab/gpu1" c 1 3
  echo "Name=gpu File=$lab/gpu[0-1]" >"$lab/gres.conf"
  cat >"$SLURM_CONF" <<END
ClusterName=lab
SlurmctldHost=head($subnet.1)
SlurmUser=root
AuthInfo=socket=$lab/munge.sock,cred_expire=10
StateSaveLocation=$lab/state
SlurmctldPidFile=$lab/state/slurmctld.pid
SlurmdSpoolDir=$lab/state/%n
SlurmdPidFile=$lab/state/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
ReturnToService=2
SlurmdTimeout=10
KillWait=5
MinJobAge=10
MaxArraySize=0
GresTypes=gpu
NodeName=n[1-2] NodeAddr=$subnet.1[0-1] CPUs=4 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES
PartitionName=brief Nodes=ALL MaxTime=1
PartitionName=urgent Nodes=ALL PriorityTier=2
END
}

accounting() {
  cat >>"$SLURM_CONF" <<END
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=$subnet.1
AccountingStoragePass=$lab/munge.sock
AccountingStorageEnforce=limits,qos
END
  (umask 077 && cat >"$lab/slurmdbd.conf") <<END
DbdHost=head
SlurmUser=root
AuthInfo=socket=$lab/munge.sock
PidFile=$lab/state/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
END
  local database=(--no-defaults --user=root --datadir="$lab/database")
  mariadb-install-db "${database[@]}" --skip-test-db --auth-root-authentication-method=normal >"$lab/log/database.log" 2>&1
  start database head mariadbd "${database[@]}" --socket="$lab/database.sock" --bind-address=127.0.0.1
  wait_until mariadb-admin --no-defaults --socket="$lab/database.sock" ping
  start slurmdbd head slurmdbd -D
  wait_until "$lab/bin/sacctmgr" --immediate add cluster lab
  "$lab/bin/sacctmgr" --quiet --immediate add qos single MaxSubmitJobsPerUser=1 >/dev/null
  "$lab/bin/sacctmgr" --quiet --immediate modify user root set qos+=single >/dev/null
  "$lab/bin/sacctmgr" --quiet --immediate add user nobody account=root >/dev/null
}

responds() { "$lab/bin/sinfo" --noheader --Node --nodes="$1" --format=%T | grep -qxE 'idle|mixed|allocated'; }

start-node() {
  start "$1" "$1" slurmd -D
  wait_until responds "$1"
}

kill-node() { ip netns pids "$(namespace "$1")" | xargs --no-run-if-empty kill -KILL 2>/dev/null || true; }

run-as() {
  exec nsenter --net="/run/netns/$(namespace head)" setpriv --reuid="$1" --regid="$(id -g "$1")" --init-groups "${@:2}"
}

# Two relays, joined by a socket file that both network namespaces can see.
relay() {
  setsid socat "UNIX-LISTEN:$lab/relay.sock,fork" "TCP:$1" </dev/null >>"$lab/log/relay.log" 2>&1 &
  echo $! >"$lab/relay.pid"
  start relay head socat "TCP-LISTEN:${1#*:},bind=${1%:*},fork" "UNIX-CONNECT:$lab/relay.sock"
  wait_until nsenter --net="/run/netns/$(namespace head)" socat -u /dev/null "TCP:$1"
}

up() {
  mkdir -p "$lab"/{bin,log,state,login-only}
  chmod 755 "$lab"
  network
  clients
  configure
  mungekey --create --keyfile="$lab/munge.key"
  start munge head munged --foreground --force --socket="$lab/munge.sock" --key-file="$lab/munge.key" \
    --pid-file="$lab/state/munge.pid" --seed-file="$lab/state/munge.seed"
  wait_until munge --no-input --socket="$lab/munge.sock"
  if [ "${1-}" = accounting ]; then accounting; fi
  start slurmctld head slurmctld -D
  for node in "${nodes[@]}"; do start-node "$node"; done
}

down() {
  [ ! -f "$lab/relay.pid" ] || kill "$(cat "$lab/relay.pid")" || true
  for host in "${nodes[@]}" head; do
    kill-node "$host" 2>/dev/null
    ip netns delete "$(namespace "$host")" 2>/dev/null || true
  done
}

case ${1-} in
  install) install ;;
  up | down | kill-node | start-node | run-as | relay)
    lab=$(realpath -m "$2")
    export SLURM_CONF=$lab/slurm.conf
    "$1" "${@:3}"
    ;;
  *) sed -n '2,12s/^# \?//p' "$0" >&2 && exit 2 ;;
esac

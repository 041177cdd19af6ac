# shellcheck shell=bash
# Furnishes the node's fresh namespaces, so that nothing it starts changes the machine.

isolate() {
  echo "$NODE_NAME" >/proc/sys/kernel/hostname
  isolate_files
  mask_kernel_settings
  create_network
}

isolate_files() {
  local directory
  # The kubelet wants its mounts to propagate to containers. unshare has already cut the tie to the machine's.
  mount --make-rshared /
  # containerd keeps its sockets here, as the machine's own would.
  mount -t tmpfs tmpfs /run
  # The kubelet and the network plugins use these paths whatever they are told.
  for directory in /var/lib/kubelet /var/lib/cni /var/log; do
    mkdir -p "$directory" "$STATE/root$directory"
    mount --bind "$STATE/root$directory" "$directory"
  done
}

# These have no namespace, and the kubelet writes any that differs from what it wants. So it reads them from files.
mask_kernel_settings() {
  local setting
  local -A wanted=(
    [vm/overcommit_memory]=1 [vm/panic_on_oom]=0 [kernel/panic]=10 [kernel/panic_on_oops]=1
    [kernel/keys/root_maxkeys]=1000000 [kernel/keys/root_maxbytes]=25000000
  )
  for setting in "${!wanted[@]}"; do
    [[ -e /proc/sys/$setting ]] || continue
    echo "${wanted[$setting]}" >"/run/${setting##*/}"
    mount --bind "/run/${setting##*/}" "/proc/sys/$setting"
  done
}

create_network() {
  ip link set lo up
  # A fixed MAC address: a bridge otherwise borrows a pod's, and changes it under the others when that pod goes.
  ip link add pods address 02:00:00:00:00:01 type bridge
  ip address add "$ADDRESS/${POD_RANGE#*/}" dev pods
  ip link set pods up
  echo 1 >/proc/sys/net/ipv4/ip_forward
  echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables
}

# shellcheck shell=bash
# A second node, in namespaces inside the first one's. The network device `second` leads to it.

# start_second VERSION
start_second() {
  local folder=$STATE/second pid
  mkdir -p "$folder"
  cp "$STATE/ca.crt" "$folder"
  write_node_credentials second second
  start_daemon second unshare --net --mount --pid --uts --fork --kill-child --mount-proc \
    "$ROOT/hack/lib/node/boot-second" "$folder" "$1"
  await_daemon second pgrep -P "${DAEMONS[second]}"
  pid=$(pgrep -P "${DAEMONS[second]}")
  ip link add second type veth peer name first netns "$pid"
  ip address add 10.245.0.1/30 dev second
  ip link set second up
  ip route add 10.244.1.0/24 via 10.245.0.2 src "$ADDRESS"
  await_daemon second test -e "$folder/ready"
}

# As when a machine is switched off, except that its Node and its pods are deleted too.
stop_second() {
  reconnect_second
  ip link delete second
  stop_daemon second
  kubectl delete node second
  kubectl delete pods --all-namespaces --field-selector spec.nodeName=second --force --grace-period=0
  await rm -rf --one-file-system "$STATE/second"
}

# Its processes keep running, and every packet from it is lost without a word.
mute_second() { iptables -t mangle -I PREROUTING -i second -j DROP; }

cut_off_second() {
  mute_second
  iptables -t mangle -I POSTROUTING -o second -j DROP
}

reconnect_second() {
  while iptables -t mangle -D PREROUTING -i second -j DROP 2>/dev/null; do :; done
  while iptables -t mangle -D POSTROUTING -o second -j DROP 2>/dev/null; do :; done
}

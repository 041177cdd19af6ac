# shellcheck shell=bash
# A control plane, with the operator as a process beside it. The caller sets WORK (a directory) and GATEHOUSE (the binary).
source "$ROOT/hack/lib/daemon.sh"

LOGS=$WORK/log

start_control_plane() {
  local answer
  coproc CONTROL_PLANE { exec "$ROOT/hack/control-plane" "$WORK"; }
  DAEMONS[control_plane]=$!
  at_exit "stop_gently control_plane"
  read -r answer <&"${CONTROL_PLANE[0]}" && [[ $answer == ready ]] || die "the control plane did not start"

  export KUBECONFIG=$WORK/kubeconfig NO_PROXY='*' no_proxy='*'
  ADDRESS=$(<"$WORK/address")
  kubectl create namespace gatehouse >/dev/null
  at_exit "stop_gently operator"
}

# start_operator FLAG...: in place of the one that is running, if any.
start_operator() {
  stop_gently operator
  # Not the default ports, which a kubelet or a web server on this machine may hold on every address.
  METRICS=http://$ADDRESS:28080
  start_daemon operator "$GATEHOUSE" operator --namespace gatehouse --bind-address "$ADDRESS" \
    --webhooks-port 20250 --webhook-url "https://$ADDRESS:20250" \
    --authority-port 29000 --authority-url "https://$ADDRESS:29000" \
    --metrics-port 28080 --agent-image localhost/gatehouse:dev --shutdown-delay 0s "$@"
  await_daemon operator curl -fsS --max-time 10 "$METRICS/readyz"
}

# Lets the operator give up its Lease, and the control plane stop its own processes.
stop_gently() {
  [[ -v DAEMONS[$1] ]] || return 0
  kill -TERM "${DAEMONS[$1]}" 2>/dev/null || true
  wait "${DAEMONS[$1]}" || true
  unset "DAEMONS[$1]"
}

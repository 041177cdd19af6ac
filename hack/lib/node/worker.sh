# shellcheck shell=bash
# What turns the control plane into a cluster that runs pods. The kubelet has its node's identity, and every other part
# uses the admin's kubeconfig. The caller sets NODE_NAME and POD_RANGE.

readonly FIRST_ADDRESS=10.244.0.1

# write_node_credentials NAME DIRECTORY
write_node_credentials() {
  new_leaf "node-$1" "/O=system:nodes/CN=system:node:$1"
  write_kubeconfig "$2/kubelet.kubeconfig" "client-certificate: $STATE/node-$1.crt, client-key: $STATE/node-$1.key"
}

start_containerd() {
  mkdir "$STATE/cni"
  cat >"$STATE/cni/pods.conflist" <<JSON
{
  "cniVersion": "1.0.0",
  "name": "pods",
  "plugins": [{
    "type": "bridge",
    "bridge": "pods",
    "hairpinMode": true,
    "ipam": {"type": "host-local", "subnet": "$POD_RANGE", "gateway": "$ADDRESS", "routes": [{"dst": "0.0.0.0/0"}]}
  }]
}
JSON
  cat >"$STATE/containerd.toml" <<TOML
version = 2
root = "$STATE/containerd"
# It would create a directory under /opt.
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$TEST_IMAGE"
# Root in a sandbox may not lower OOM scores.
restrict_oom_score_adj = true
# Its profile would be loaded for the whole machine.
disable_apparmor = true
cni = { bin_dir = "/usr/lib/cni", conf_dir = "$STATE/cni" }
TOML
  start_daemon containerd containerd --config "$STATE/containerd.toml"
  await_daemon containerd ctr version
}

start_dns() {
  cat >"$STATE/Corefile" <<COREFILE
cluster.local {
  bind $ADDRESS
  kubernetes cluster.local {
    kubeconfig $KUBECONFIG
  }
}
COREFILE
  start_daemon coredns coredns -conf "$STATE/Corefile"
  await_daemon coredns busybox nslookup -type=a kubernetes.default.svc.cluster.local "$ADDRESS"
}

start_proxy() {
  # Zero leaves the size of the connection table alone, which is the whole machine's.
  start_daemon kube-proxy "$KUBERNETES/kube-proxy" --kubeconfig="$KUBECONFIG" --cluster-cidr=10.244.0.0/16 \
    --conntrack-max-per-core=0 --oom-score-adj=0
}

# start_kubelet VERSION FLAG...
start_kubelet() {
  use_kubernetes "$1"
  cat >"$STATE/kubelet.yaml" <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $STATE/ca.crt}}
clusterDNS: [$FIRST_ADDRESS]
clusterDomain: cluster.local
volumePluginDir: $STATE/volume-plugins
# The machine's resolvers are out of reach.
resolvConf: ""
# There is no systemd in here.
cgroupDriver: cgroupfs
cgroupRoot: /${CGROUP_ROOT:-}
enforceNodeAllocatable: []
failCgroupV1: false
oomScoreAdj: 0
# The benchmark starts the usual 110 beside the operator.
maxPods: 120
failSwapOn: false
# A full disk on this machine must not evict pods, or delete images that can't be pulled again.
evictionHard: {nodefs.available: 0%, imagefs.available: 0%}
imageGCHighThresholdPercent: 100
YAML
  start_daemon kubelet "$KUBERNETES/kubelet" --config="$STATE/kubelet.yaml" --kubeconfig="$STATE/kubelet.kubeconfig" \
    --node-ip="$ADDRESS" "${POD_CERTIFICATE_GATES[@]}" "${@:2}"
  await_daemon kubelet curl -fsS --max-time 1 http://127.0.0.1:10248/healthz
  await_daemon kubelet node_takes_pods
  await_daemon kube-proxy curl -fsS --max-time 1 --cacert "$STATE/ca.crt" https://10.96.0.1/livez
}

# A node keeps its not-ready taint for a moment after it turns Ready.
node_takes_pods() {
  [[ $(kubectl get node "$NODE_NAME" -o 'jsonpath={.status.conditions[?(@.type=="Ready")].status}{.spec.taints}') == True ]]
}

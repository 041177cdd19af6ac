# shellcheck shell=bash
# The parts of a control plane that hack/control-plane and hack/node have in common.
# The caller sets STATE (a directory), LOGS and ADDRESS, and sources daemon.sh.

# Below the ephemeral range, and not the usual ones, which a real cluster on this machine may hold on every address.
readonly APISERVER_PORT=26443 ETCD_PORT=22379 ETCD_PEER_PORT=22380

# use_kubernetes VERSION: picks the programs, and the flags that `enrollment: podCertificate` needs with them.
# shellcheck disable=SC2034 # The scripts that source this one use them.
use_kubernetes() {
  KUBERNETES=$TOOLS/env/kubernetes-$1/bin POD_CERTIFICATE_GATES=() POD_CERTIFICATE_APIS=()
  [[ -x $KUBERNETES/kube-apiserver ]] || die "Kubernetes $1 is missing: run KUBERNETES_VERSION=$1 hack/tools cluster"
  [[ $1 == 1.3[4-6].* ]] || return 0
  POD_CERTIFICATE_GATES=("--feature-gates=PodCertificateRequest=true,ClusterTrustBundle=true,ClusterTrustBundleProjection=true")
  POD_CERTIFICATE_APIS=("--runtime-config=certificates.k8s.io/v1alpha1=true,certificates.k8s.io/v1beta1=true")
}

# new_certificate NAME SUBJECT OPENSSL_OPTION...: writes NAME.crt and NAME.key. P-256, since RSA keys are slow to make.
new_certificate() {
  local output
  output=$(openssl req -x509 -config /dev/null -days 30 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
    -keyout "$STATE/$1.key" -out "$STATE/$1.crt" -subj "$2" "${@:3}" 2>&1) || die "cannot make $1.crt: $output"
}

# new_leaf NAME SUBJECT OPENSSL_OPTION...
new_leaf() { new_certificate "$@" -CA "$STATE/ca.crt" -CAkey "$STATE/ca.key" -addext basicConstraints=CA:FALSE; }

write_credentials() {
  local service=IP:10.96.0.1,DNS:kubernetes,DNS:kubernetes.default,DNS:kubernetes.default.svc
  new_certificate ca /CN=kubernetes-ca -addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign
  new_leaf apiserver /CN=kube-apiserver -addext "subjectAltName=IP:$ADDRESS,$service,DNS:kubernetes.default.svc.cluster.local"
  openssl ecparam -name prime256v1 -genkey -noout -out "$STATE/service-account.key"

  SERVER=https://$ADDRESS:$APISERVER_PORT
  TOKEN=$(openssl rand -hex 16)
  echo "$TOKEN,admin,admin,system:masters" >"$STATE/tokens.csv"
  write_kubeconfig kubeconfig "token: $TOKEN"
}

# write_kubeconfig FILE CREDENTIAL
write_kubeconfig() {
  cat >"$STATE/$1" <<YAML
apiVersion: v1
kind: Config
current-context: throwaway
contexts:
  - name: throwaway
    context: {cluster: throwaway, user: throwaway}
clusters:
  - name: throwaway
    cluster:
      server: $SERVER
      certificate-authority-data: $(base64 -w0 "$STATE/ca.crt")
users:
  - name: throwaway
    user: {$2}
YAML
}

# Cheaper than kubectl, which matters in a polling loop.
api_get() { curl -fsS --noproxy '*' --max-time 10 --cacert "$STATE/ca.crt" -H "Authorization: Bearer $TOKEN" "$SERVER$1"; }

start_etcd() {
  local peer=http://$ADDRESS:$ETCD_PEER_PORT
  ETCD=http://$ADDRESS:$ETCD_PORT
  # A lone member still waits out an election before it serves, so keep that short.
  start_daemon etcd etcd --data-dir="$STATE/etcd-data" --unsafe-no-fsync --logger=zap --log-level=warn \
    --heartbeat-interval=20 --election-timeout=100 --quota-backend-bytes=$((8 << 30)) \
    --listen-client-urls="$ETCD" --advertise-client-urls="$ETCD" \
    --listen-peer-urls="$peer" --initial-advertise-peer-urls="$peer" --initial-cluster="default=$peer"
  await_daemon etcd curl -fsS --noproxy '*' --max-time 10 "$ETCD/health"
}

# start_apiserver FLAG...
start_apiserver() {
  start_daemon kube-apiserver "$KUBERNETES/kube-apiserver" --etcd-servers="$ETCD" \
    --bind-address="$ADDRESS" --advertise-address="$ADDRESS" --secure-port=$APISERVER_PORT \
    --tls-cert-file="$STATE/apiserver.crt" --tls-private-key-file="$STATE/apiserver.key" \
    --client-ca-file="$STATE/ca.crt" --token-auth-file="$STATE/tokens.csv" \
    --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction \
    --service-account-issuer=https://kubernetes.default.svc \
    --service-account-key-file="$STATE/service-account.key" \
    --service-account-signing-key-file="$STATE/service-account.key" \
    --service-cluster-ip-range=10.96.0.0/16 --allow-privileged \
    --enable-priority-and-fairness=false --profiling=false "$@"
  await_daemon kube-apiserver api_get /readyz
}

# start_controller_manager FLAG...
start_controller_manager() {
  start_daemon kube-controller-manager "$KUBERNETES/kube-controller-manager" --kubeconfig="$STATE/kubeconfig" \
    --leader-elect=false --secure-port=0 --kube-api-qps=500 --kube-api-burst=1000 "$@"
  # No pod is admitted to a namespace before this exists.
  await_daemon kube-controller-manager api_get /api/v1/namespaces/default/serviceaccounts/default
}

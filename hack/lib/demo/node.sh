# shellcheck shell=bash
# The tour's moves on a real node.

install_gatehouse() {
  once helm install gatehouse charts/gatehouse -n gatehouse --create-namespace \
    --set image.repository=localhost/gatehouse --set image.tag=dev --wait
  shows Running kubectl -n gatehouse get pods
}

set_token_lifetime() { upgrade "config.tokenLifetime=$1"; }

set_protection() { upgrade "namespaceProtection.enabled=$1"; }

upgrade() {
  once helm upgrade gatehouse charts/gatehouse -n gatehouse --reuse-values --set "$1" --wait --hide-notes
  await old_replicas_gone
}

# Helm doesn't wait for them, and until they go they answer with the old settings.
old_replicas_gone() {
  [[ -z $(kubectl -n gatehouse get pods -o 'jsonpath={.items[*].metadata.deletionTimestamp}') ]]
}

talk_over_mtls() {
  once kubectl -n mtls wait --for=condition=Ready pod/server pod/client --timeout=120s
  say "The client checks the server's name and gets its 'hello' back reversed. The server checks the client."
  shows 'Verified peername: server.mtls.svc*olleh' log_of client
  shows 'client.mtls.svc*Verification: OK' log_of server
}

log_of() { kubectl -n mtls logs "$1" -c "$1" | handshake_lines; }

replace_root() {
  say "That server reads its files only once. These two pods read them for each connection, and make several a second."
  once kubectl -n mtls delete pod server client --wait=false
  once kubectl -n mtls apply -f hack/lib/demo/traffic.yaml
  shows 'ok under' handshakes
  once gatehouse ca rotate --within 10m --restart
  await caller_has_one_root
  shows 'ok under*ok under' handshakes
  [[ $(handshakes) != *FAILED* ]] || die "a handshake has failed"
  once kubectl -n mtls delete pods -l app=traffic --wait=false
}

caller_has_one_root() { [[ $(kubectl -n mtls exec caller -c app -- grep -c BEGIN root.crt) == 1 ]]; }

handshakes() { kubectl -n mtls logs caller -c app | uniq -c; }

show_kubelet_mode() {
  if [[ $KUBERNETES_VERSION == 1.3[0-3].* ]]; then
    say "That takes Kubernetes 1.34."
    return
  fi
  once kubectl -n mtls run lean --image=localhost/busybox:test --annotations=autocert.step.sm/name=lean.mtls.svc \
    --annotations=gatehouse.dev/enrollment=podCertificate -- sleep 1000
  once kubectl -n mtls wait --for=condition=Ready pod/lean --timeout=120s
  shows 'lean*<none>' kubectl -n mtls get pod lean -o 'custom-columns=POD:.metadata.name,INJECTED:.spec.initContainers[*].name'
  shows DNS:lean.mtls.svc kubectl -n mtls exec lean -- openssl x509 -in /var/run/autocert.step.sm/site.crt -noout -ext subjectAltName
}

# shellcheck shell=bash
# The tour's moves on a control plane alone, where this script stands in for Helm and the kubelet.
source "$ROOT/hack/lib/local.sh"

install_gatehouse() {
  say "Starting etcd, kube-apiserver and the operator."
  start_control_plane
  echo 'namePolicy: strict' >"$WORK/config.yaml"
  start_operator --config "$WORK/config.yaml"
}

set_token_lifetime() {
  say "Restarting the operator with 'tokenLifetime: $1' in its config."
  echo "tokenLifetime: $1" >>"$WORK/config.yaml"
  start_operator --config "$WORK/config.yaml"
}

set_protection() {
  say "Restarting the operator with --enable-namespace-protection=$1."
  start_operator --config "$WORK/config.yaml" --enable-namespace-protection="$1"
}

talk_over_mtls() {
  say "No kubelet runs these pods, so the agent runs here, with the environment that each was given."
  once bootstrap server
  once bootstrap client
  start_daemon server env --chdir="$WORK/pods/server" openssl s_server -accept "$ADDRESS:28443" -rev \
    -cert site.crt -cert_chain site.crt -key site.key -CAfile root.crt -Verify 2 -verify_return_error
  say "The client checks the server's name and gets its 'hello' back reversed. The server checks the client."
  shows 'Verified peername: server.mtls.svc*olleh' call_server
  shows 'client.mtls.svc*Verification: OK' server_log
  stop_daemon server
}

bootstrap() {
  local token
  token=$(secret_field "$(token_secret_of "$1")" token)
  mkdir -p "$WORK/pods/$1"
  STEP_CA_URL=$(bootstrapper_env "$1" STEP_CA_URL value) STEP_FINGERPRINT=$(bootstrapper_env "$1" STEP_FINGERPRINT value) \
  STEP_TOKEN=$token POD_NAME=$1 GATEHOUSE_DIR=$WORK/pods/$1 timeout 60 "$GATEHOUSE" agent bootstrap && ls "$WORK/pods/$1"
}

call_server() {
  printf 'hello\nCLOSE\n' | env --chdir="$WORK/pods/client" timeout 5 openssl s_client -connect "$ADDRESS:28443" -brief -ign_eof \
    -cert site.crt -cert_chain site.crt -key site.key \
    -CAfile root.crt -verify_hostname server.mtls.svc -verify_return_error 2>&1 | handshake_lines
}

server_log() { handshake_lines <"$LOGS/server.log"; }

replace_root() {
  say "That takes running pods, so here is only the plan."
  once gatehouse ca rotate --within 10m --dry-run
}

show_kubelet_mode() {
  say "That takes a kubelet, and an API that this control plane doesn't serve. So the pod gets the agent, and is told why."
  shows 'gets the agent' kubectl -n mtls run lean --image=localhost/busybox:test --annotations=autocert.step.sm/name=lean.mtls.svc \
    --annotations=gatehouse.dev/enrollment=podCertificate --dry-run=server
}

# shellcheck shell=bash
# The node can pull nothing, so its pause image and test workload is made from this machine's programs.

readonly TEST_IMAGE=localhost/busybox:test

load_test_image() {
  local work=$STATE/test-image applet container
  local files=$work/files buildah=(buildah --root "$work/storage" --storage-driver vfs)
  mkdir -p "$files"/{bin,lib,tmp} "$STATE/images"
  chmod 1777 "$files/tmp"
  copy_program busybox "$files"
  copy_program openssl "$files"
  for applet in $(busybox --list); do [[ -e $files/bin/$applet ]] || ln -s busybox "$files/bin/$applet"; done

  container=$("${buildah[@]}" from scratch)
  "${buildah[@]}" add --quiet "$container" "$files" /
  # Process 1 ignores SIGTERM unless it handles it, and each pod would then sit out its grace period.
  "${buildah[@]}" config --env PATH=/bin --env LD_LIBRARY_PATH=/lib --env OPENSSL_CONF=/dev/null \
    --cmd '["sh", "-c", "trap exit TERM; sleep 2147483647 & wait"]' "$container"
  "${buildah[@]}" commit --quiet "$container" "docker-archive:$STATE/images/test.tar:$TEST_IMAGE"
  ctr -n k8s.io images import "$STATE/images/test.tar"
}

# copy_program NAME ROOT: with its libraries, and its loader at the path that it asks for.
copy_program() {
  local program name arrow path
  program=$(realpath "$(command -v "$1")")
  install "$program" "$2/bin/$1"
  while read -r name arrow path _; do
    if [[ $name == /* ]]; then
      install -D "$name" "$2$name"
    elif [[ $arrow == '=>' ]]; then
      install "$path" "$2/lib/$name"
    fi
  done < <(ldd "$program" 2>/dev/null || true)
}

# shellcheck shell=bash
# What every script here needs: strict mode, the checkout, the pinned tools, messages and waiting.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
TOOLS=$ROOT/.tools
# For what takes too long to build again in each clone.
CACHE=${XDG_CACHE_HOME:-${HOME:-/tmp}/.cache}/gatehouse
[[ $PATH == "$TOOLS/bin:"* ]] || export PATH=$TOOLS/bin:$PATH
# Of the test clusters: any version that conda-forge or hack/kubernetes has.
export KUBERNETES_VERSION=${KUBERNETES_VERSION:-1.34.3}

note() { echo "$*" >&2; }

die() {
  note "${0##*/}: $*"
  exit 1
}

have() { command -v "$1" >/dev/null; }

# Prints the comment at the top of the running script.
usage() {
  sed -n '2,/^[^#]/s/^# \?//p' "$0" >&2
  exit 2
}

# await COMMAND...: repeats it until it succeeds. The limit suits a machine that is busy with other clusters.
await() {
  local limit=${AWAIT_SECONDS:-120} start=$SECONDS output
  until output=$("$@" 2>&1); do
    if ((SECONDS - start >= limit)); then
      note "gave up after ${limit}s on: $*${output:+$'\n'$output}"
      return 1
    fi
    sleep 0.2
  done
}

# at_exit COMMAND: runs it when the script ends, by a signal too. The last one added runs first.
at_exit() {
  EXIT_COMMANDS=("$1" "${EXIT_COMMANDS[@]}")
  trap run_exit_commands EXIT
  trap 'exit 129' HUP
  trap 'exit 130' INT
  trap 'exit 141' PIPE
  trap 'exit 143' TERM
}
EXIT_COMMANDS=()

run_exit_commands() {
  local command
  # A second Ctrl-C must not leave the job half done.
  trap '' HUP INT PIPE TERM
  for command in "${EXIT_COMMANDS[@]}"; do eval "$command" || true; done
}

# in_background COMMAND...: starts it in a process group of its own, which ends with this script.
in_background() {
  set -m
  "$@" </dev/null &
  set +m
  at_exit end_jobs
}

end_jobs() { for job in $(jobs -pr); do kill -- "-$job" 2>/dev/null; done; }

# The Go of `hack/tools go`.
pinned_go() { env -u GOROOT GOTOOLCHAIN=local CGO_ENABLED=0 GOCACHE="$CACHE/go" "$TOOLS/env/go/bin/go" "$@"; }

# shellcheck shell=bash
# Runs checks to the end, whichever fail, and sums them up.

REPORT=()
REPORT_STATUS=0

# check NAME COMMAND...
check() {
  local name=$1 start=$SECONDS status
  shift
  note $'\n'"=== $name"
  # Not `if` or `||`: either would turn `set -e` off inside a function.
  set +e
  (
    set -e
    "$@"
  )
  status=$?
  set -e
  if ((status == 0)); then record "$name" passed "$((SECONDS - start))s"; else record "$name" FAILED "$((SECONDS - start))s"; fi
}

# skip NAME REASON
skip() {
  if [[ ${CI:-} == true ]]; then record "$1" FAILED "may not be skipped with CI=true: $2"; else record "$1" skipped "$2"; fi
}

record() {
  [[ $2 != FAILED ]] || REPORT_STATUS=1
  REPORT+=("$(printf '%-12s %-8s %s' "$@")")
}

finish_report() {
  printf '%s\n' "" "=== summary" "${REPORT[@]}"
  return $REPORT_STATUS
}

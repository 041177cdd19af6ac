# shellcheck shell=bash
# Runs checks to the end, whichever fail, and sums them up.

# A file, so that a check in the background can add to it.
REPORT=$(mktemp)
at_exit "rm -f \"\$REPORT\"*"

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

record() { printf '%-12s %-8s %s\n' "$@" >>"$REPORT"; }

finish_report() {
  printf '\n=== summary\n%s\n' "$(<"$REPORT")"
  ! grep -qE '^\S+ +FAILED' "$REPORT"
}

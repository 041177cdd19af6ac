# shellcheck shell=bash
# Shows a command with its output, and ends the tour unless the output is what the tour says.
# A cluster takes a moment to act, so each command is repeated until then, and must be safe to repeat.

heading() { printf '\n== %s\n' "$*"; }

say() { printf '\n%s\n' "$*"; }

# shows PATTERN COMMAND...: it succeeds, and its output matches.
shows() { present succeeds "$@"; }

# refused PATTERN COMMAND...: it fails, and its output matches.
refused() { present fails "$@"; }

present() {
  local command="${*:3}" status=0
  printf '\n$ %s\n' "${command//"$WORK/"/}"
  await matches "$@" 2>/dev/null || status=$?
  sed 's/^/  /' "$WORK/output"
  ((status == 0)) || die "expected a command that $1${2:+ and prints \"$2\"}"
}

matches() {
  local outcome=succeeds
  "${@:3}" >"$WORK/output" 2>&1 || outcome=fails
  [[ $outcome == "$1" && $(<"$WORK/output") == *$2* ]]
}

# once COMMAND...: for one that is not safe to repeat.
once() { AWAIT_SECONDS=0 shows '' "$@"; }

# shellcheck shell=bash
# Background processes, known by name, each with a log under $LOGS.

declare -gA DAEMONS=()

# start_daemon NAME COMMAND...
start_daemon() {
  local name=$1
  shift
  # The kernel ends it with this script, even when the script is killed and no trap runs.
  setpriv --pdeathsig KILL "$@" </dev/null >>"$LOGS/$name.log" 2>&1 &
  DAEMONS[$name]=$!
}

# stop_daemon NAME...: no grace, since none of them holds anything worth a slow shutdown.
stop_daemon() {
  local name
  for name; do
    [[ -v DAEMONS[$name] ]] || continue
    { kill -KILL "${DAEMONS[$name]}" && wait "${DAEMONS[$name]}"; } 2>/dev/null || true
    unset "DAEMONS[$name]"
  done
}

stop_daemons() { stop_daemon "${!DAEMONS[@]}"; }

# await_daemon NAME COMMAND...: like await, but a daemon that exits ends the script at once, with its log.
await_daemon() {
  local name=$1
  shift
  await exited_or "$name" "$@" && ! exited "$name" && return
  tail -n 20 "$LOGS/$name.log" >&2
  die "$name did not come up; its log is $LOGS/$name.log"
}

exited() { ! kill -0 "${DAEMONS[$1]}" 2>/dev/null; }

exited_or() { exited "$1" || "${@:2}"; }

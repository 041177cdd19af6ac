# shellcheck shell=bash
# The node gets a cgroup of its own in each hierarchy, so two nodes don't meet and `down` knows what to remove.

readonly CGROUPS=/sys/fs/cgroup

cgroup_v2() { [[ -f $CGROUPS/cgroup.controllers ]]; }

cgroups_usable() {
  local controller
  for controller in cpu memory pids; do
    if cgroup_v2; then
      [[ -w $CGROUPS ]] && grep -qw $controller $CGROUPS/cgroup.subtree_control || return 1
    else
      [[ -w $CGROUPS/$controller ]] || return 1
    fi
  done
}

# On v1 these are the caller's cgroups, whose limits then hold for pods too.
# On v2 it has to be the root: no other cgroup may both hold processes and pass controllers on.
parent_cgroups() {
  local hierarchy path
  if cgroup_v2; then
    echo $CGROUPS
    return
  fi
  while IFS=: read -r _ hierarchy path; do
    hierarchy=${hierarchy#name=}
    path=$CGROUPS/${hierarchy:-unified}${path%/}
    [[ ! -d $path ]] || echo "$path"
  done </proc/self/cgroup
}

# create_cgroups NAME: prints each directory.
create_cgroups() {
  local parent
  for parent in $(parent_cgroups); do
    mkdir "$parent/$1"
    echo "$parent/$1"
    # A new v1 cpuset has no CPUs and no memory nodes, and takes no process until it has both.
    if ! cgroup_v2 && [[ -f $parent/cpuset.cpus ]]; then
      cat "$parent/cpuset.cpus" >"$parent/$1/cpuset.cpus"
      cat "$parent/cpuset.mems" >"$parent/$1/cpuset.mems"
    fi
  done
}

# join_cgroups FILE: moves this script into each directory that it lists.
join_cgroups() {
  local directory
  while read -r directory; do echo $$ >"$directory/cgroup.procs"; done <"$1"
}

# remove_cgroups FILE: fails while a process is left in one of the directories that it lists.
remove_cgroups() {
  local directory
  while read -r directory; do
    [[ ! -d $directory ]] || find "$directory" -depth -type d -exec rmdir {} + || return 1
  done <"$1"
}

# For use inside the cgroup namespace. The mounts that it inherits still show the machine's whole tree.
remount_cgroups() {
  local mounts type target options
  mounts=$(findmnt --list --noheadings --types cgroup,cgroup2 --output FSTYPE,TARGET,OPTIONS)
  while read -r type target options; do
    umount --lazy "$target"
    mount -t "$type" -o "$options" "$type" "$target"
  done <<<"$mounts"
}

# For use inside, on v2: empties the node's cgroup into a leaf, so that it may pass controllers on to pods.
delegate_cgroups() {
  local controller controllers
  mkdir $CGROUPS/daemons
  echo $$ >$CGROUPS/daemons/cgroup.procs
  read -ra controllers <$CGROUPS/cgroup.controllers
  for controller in "${controllers[@]}"; do echo "+$controller" >$CGROUPS/cgroup.subtree_control; done
}

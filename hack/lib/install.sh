# shellcheck shell=bash
# The ways in which hack/tools gets a program. Each does nothing when it has been done.

readonly MICROMAMBA_VERSION=2.9.0-0

# conda_install ENV PACKAGE=VERSION...: fills $TOOLS/env/ENV, afresh when a pin has changed.
conda_install() {
  local prefix=$TOOLS/env/$1
  shift
  [[ -f $prefix/pins && $(<"$prefix/pins") == "$*" ]] && return
  have micromamba || fetch_micromamba
  note "Installing $*"
  rm -rf "$prefix"
  micromamba create --yes --quiet --root-prefix "$TOOLS/mamba" --prefix "$prefix" \
    --override-channels --channel conda-forge "$@" >&2
  echo "$*" >"$prefix/pins"
}

# expose ENV PROGRAM...: puts these, and nothing else of that environment, on PATH.
expose() {
  local program
  for program in "${@:2}"; do link "../env/$1/bin/$program" "$program"; done
}

# link TARGET NAME: leaves a correct link alone, since a running test may be using it.
link() { [[ $(readlink "$TOOLS/bin/$2") == "$1" ]] || ln -sfn "$1" "$TOOLS/bin/$2"; }

fetch_micromamba() {
  local platform url download=$TOOLS/micromamba.download
  case $(uname -sm) in
    "Linux x86_64") platform=linux-64 ;;
    "Linux aarch64") platform=linux-aarch64 ;;
    *) die "the pinned tools need Linux on x86_64 or aarch64, and this is $(uname -sm)" ;;
  esac
  url=https://github.com/mamba-org/micromamba-releases/releases/download/$MICROMAMBA_VERSION/micromamba-$platform
  note "Fetching micromamba $MICROMAMBA_VERSION"
  curl -fsSL --retry 3 -o "$download" "$url" || die "cannot fetch $url: install micromamba, then try again"
  [[ $(sha256sum "$download" | cut -c-64) == "$(curl -fsSL --retry 3 "$url.sha256" | cut -c-64)" ]] ||
    die "$url does not match its published checksum"
  chmod +x "$download"
  mv "$download" "$TOOLS/bin/micromamba"
}

# apt_install PROOF=PACKAGE...: installs each package whose proof, a program or a path, is missing.
# Asking dpkg instead would replace a containerd that came with Docker.
apt_install() {
  local pair missing=()
  for pair; do have "${pair%=*}" || [[ $pair == /* && -e ${pair%=*} ]] || missing+=("${pair#*=}"); done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)) || ! have apt-get; then
    die "these Debian packages are missing, and installing them takes root and apt: ${missing[*]}"
  fi
  note "Installing ${missing[*]}"
  apt-get update -qq >&2
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends --no-remove "${missing[@]}" >/dev/null
}

# apt_unpack PROGRAM PACKAGE...: takes one program out of the first package that exists.
# Installing the package would start its server.
apt_unpack() {
  local program=$1 work=$TOOLS/unpack package
  have "$program" && return
  have apt-get || die "$program is missing, and there is no apt to fetch it"
  note "Fetching $program"
  ((EUID != 0)) || apt-get update -qq >&2
  rm -rf "$work"
  mkdir "$work"
  for package in "${@:2}"; do
    if (cd "$work" && apt-get download -qq "$package" 2>/dev/null); then break; fi
  done
  dpkg --extract "$work"/*.deb "$work" || die "apt has none of: ${*:2}"
  mv "$work/usr/bin/$program" "$TOOLS/bin/$program"
  rm -rf "$work"
}

# apt_unpack_all FOLDER PACKAGE...: unpacks them into $TOOLS/FOLDER, with whatever they need that this machine lacks.
apt_unpack_all() {
  local folder=$TOOLS/$1 work=$TOOLS/unpack package
  shift
  [[ -f $folder/pins && $(<"$folder/pins") == "$*" ]] && return
  if ((EUID != 0)) || ! have apt-get; then die "fetching these Debian packages takes root and apt: $*"; fi
  note "Fetching $*"
  rm -rf "$work" "$folder"
  mkdir -p "$work/partial" "$folder"
  apt-get update -qq >&2
  apt-get install -qq --download-only --no-install-recommends -o Dir::Cache::archives="$work" -o APT::Sandbox::User=root "$@" >/dev/null
  for package in "$work"/*.deb; do [[ ! -e $package ]] || dpkg --extract "$package" "$folder"; done
  rm -rf "$work"
  echo "$*" >"$folder/pins"
}

# go_build PROGRAM DIRECTORY: builds one of the programs under hack/step-ca, afresh when it or Go has changed.
go_build() {
  local program=$TOOLS/bin/$1 source=$ROOT/hack/step-ca/$2/main.go
  [[ $program -nt $source && $program -nt $ROOT/hack/go && $(go version "$program") == *": $(go env GOVERSION)" ]] && return
  note "Building $1"
  "$ROOT/hack/go" build -o "$program.new" "$source"
  mv "$program.new" "$program"
}

#!/bin/sh
# Installs the programs that tests run, unless they are on the PATH: Chromium, Prometheus, qemu and a
# compiler for Arm with apt, and kustomize from conda-forge. Prometheus and kustomize go into .venv/tools.
set -e
tools="$PWD/.venv/tools"
PATH="$PATH:$tools/bin"
[ "$(id -u)" = 0 ] || as_root=sudo
has() { command -v "$1" >/dev/null; }

if ! has kustomize && has micromamba; then
    rm -rf "$tools"
    micromamba create -q -y -p "$tools" -c conda-forge kustomize
fi
arm_tools=
[ "$(uname -m)" != x86_64 ] || arm_tools="qemu-aarch64 aarch64-linux-gnu-gcc"
if [ "$arm_tools" ] && ! { has qemu-aarch64 && has aarch64-linux-gnu-gcc; } && has apt-get; then
    $as_root apt-get update -qq
    $as_root apt-get install -y -qq --no-install-recommends qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
fi
if ! { has chromium && has prometheus && has promtool; } && has apt-get; then
    $as_root apt-get update -qq
    has chromium || $as_root apt-get install -y -qq --no-install-recommends chromium
    # Only unpacked: to install it would start a server. Some releases package promtool apart.
    mkdir -p "$tools/bin" "$tools/debs" && cd "$tools/debs"
    apt-get download -qq $(apt-cache pkgnames prom | grep -x -e prometheus -e promtool)
    for package in *.deb; do dpkg -x "$package" .; done
    cp usr/bin/prom* "$tools/bin"
fi
for program in chromium prometheus promtool kustomize $arm_tools; do
    has $program || { echo "The tests need $program. Install it, and put it on the PATH."; exit 1; }
done

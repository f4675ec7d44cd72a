#!/bin/sh
# Installs redis-server with the system's package manager. kvbaton serves without Redis, so a
# failure here is reported and does not stop `make install`.
[ "$(id -u)" = 0 ] || as_root=sudo
has() { command -v "$1" >/dev/null; }

echo "Installing Redis, which holds the mesh's request state"
if has apt-get; then
    $as_root apt-get update -qq && $as_root apt-get install -y -qq redis-server
elif has dnf; then
    $as_root dnf install -y redis
elif has zypper; then
    $as_root zypper --non-interactive install redis
elif has pacman; then
    $as_root pacman -S --noconfirm redis
elif has apk; then
    $as_root apk add redis
fi
has redis-server || echo "Redis could not be installed. Put redis-server on the PATH, or pass --redis-url."

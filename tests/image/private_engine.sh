#!/bin/sh
# Runs a Docker engine with all its state in the folder $1, until SIGTERM. Needs root and Debian's apt.
# Start it under `unshare --mount`.
set -eu
cd "$1"
mkdir -p lists/partial
apt="apt-get -qq -o Dir::State::Lists=$PWD/lists -o Dir::Cache=$PWD/cache -o APT::Sandbox::User=root"
$apt update
$apt download docker.io containerd runc tini
for package in ./*.deb; do dpkg -x "$package" tools; done
ln -sf tini-static tools/usr/bin/docker-init
export PATH="$PWD/tools/usr/bin:$PWD/tools/usr/sbin:$PATH"
for folder in /run /var/lib /var/cache /var/tmp; do mount -t tmpfs tmpfs "$folder"; done

cat > containerd.toml <<END
version = 2
root = "$PWD/containerd"
state = "/run/containerd"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
[grpc]
address = "$PWD/containerd.sock"
END
echo '{"deprecated-key-path": "'"$PWD"'/key.json"}' > daemon.json
containerd --config containerd.toml &
containerd=$!
dockerd --config-file daemon.json --containerd "$PWD/containerd.sock" --data-root "$PWD/data" \
  --exec-root /run/docker --pidfile "$PWD/pid" --host "unix://$PWD/docker.sock" \
  --cgroup-parent "graft-test-$$" --iptables=false --ip-forward=false --ip-masq=false --bridge=none &
dockerd=$!
trap 'kill $dockerd' TERM
wait $dockerd || wait $dockerd || true
kill $containerd
wait

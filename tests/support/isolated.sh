#!/bin/sh
# Run a command in a network namespace that has only loopback, or plainly where that is not permitted.
# An empty file system covers the default kernel cache, so that the command neither reads nor writes the user's.
cache=/var/tmp/kimi-launch-$(id -u)
cover='mkdir -p -m 700 "$0" && mount -t tmpfs -o mode=700 kernels "$0"'
for flags in "--net" "--net --map-root-user"; do
    if unshare $flags ip link set lo up 2>/dev/null; then
        if unshare $flags --mount sh -c "$cover" "$cache" 2>/dev/null; then
            exec unshare $flags --mount sh -c "$cover"' && ip link set lo up && exec "$@"' "$cache" "$@"
        fi
        exec unshare $flags sh -c 'ip link set lo up && exec "$@"' sh "$@"
    fi
done
exec "$@"

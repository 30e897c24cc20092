#!/bin/sh
# Run a command in a network namespace that has only loopback, or plainly where that is not permitted.
for flags in "--net" "--net --map-root-user"; do
    if unshare $flags ip link set lo up 2>/dev/null; then
        exec unshare $flags sh -c 'ip link set lo up && exec "$@"' sh "$@"
    fi
done
exec "$@"

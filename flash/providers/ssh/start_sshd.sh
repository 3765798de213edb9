#!/bin/sh
# start_sshd.sh COMMAND...
#
# Runs a rented container's command beside an sshd, whose one key can forward the port of FLASH_API_URL and nothing else.

serve() {
    set -eu
    PATH=$PATH:/usr/sbin
    export DEBIAN_FRONTEND=noninteractive
    for _ in 1 2 3; do
        command -v sshd > /dev/null && break
        { apt-get update -qq && apt-get install -qq --yes --no-install-recommends openssh-server; } || sleep 5
    done
    sshd=$(command -v sshd) || { echo "flash boot: the image has no sshd, and apt-get could not install one"; exit 1; }

    mkdir -p /run/sshd
    folder=$(mktemp -d)
    umask 077
    echo "$FLASH_SSHD_HOST_KEY" | base64 -d > "$folder/host_key"
    echo "$FLASH_SSHD_CLIENT_KEY" | base64 -d > "$folder/authorized_keys"
    # A connection that was cut holds the forward's port until ClientAliveInterval ends it.
    cat > "$folder/config" << END
Port $FLASH_SSHD_PORT
HostKey $folder/host_key
AuthorizedKeysFile $folder/authorized_keys
StrictModes no
PidFile none
AuthenticationMethods publickey
PermitRootLogin prohibit-password
MaxSessions 0
AllowTcpForwarding remote
AllowStreamLocalForwarding no
PermitListen ${FLASH_API_URL#http://}
ClientAliveInterval 10
ClientAliveCountMax 2
END
    exec env -i "$sshd" -D -e -f "$folder/config"
}

serve &
unset FLASH_SSHD FLASH_SSHD_HOST_KEY FLASH_SSHD_CLIENT_KEY FLASH_SSHD_PORT
# A sibling of the sshd, since a worker kills all its descendants between two runs.
"$@" &
# The container ends with the command. What waits for that keeps no secret in its environment, where a run could read it.
exec env -i PATH="$PATH" python3 -I -S -c '
import os, sys
sys.exit(next(bool(status) for pid, status in iter(os.wait, None) if pid == int(sys.argv[1])))
' $!

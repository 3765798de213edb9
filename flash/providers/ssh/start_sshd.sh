#!/bin/sh
# Starts the sshd of a rented container. Its one key can forward the port of FLASH_API_URL, and do nothing else.
set -eu
PATH=$PATH:/usr/sbin

for _ in 1 2 3; do
    command -v sshd > /dev/null && break
    export DEBIAN_FRONTEND=noninteractive
    { apt-get update -qq && apt-get install -qq --yes --no-install-recommends openssh-server; } < /dev/null || sleep 5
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
exec env -i "$sshd" -D -e -f "$folder/config" < /dev/null

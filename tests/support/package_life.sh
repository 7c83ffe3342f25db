#!/bin/bash
# Takes the package from installation to purge. It runs on the machine of machine.sh, with old.deb and new.deb in /mnt.
set -euxo pipefail

unit() { systemctl show sectiond --value --property "$1"; }
healthy() { curl -sf --retry 30 --retry-delay 1 --retry-all-errors 127.0.0.1:7474/healthz > /dev/null; }
until_unit() { until [ "$(unit "$1")" = "$2" ]; do sleep 0.1; done; }
config=/etc/section/sectiond.toml

: Installing starts nothing, and keeps the configuration from other users.
dpkg -i /mnt/old.deb
test "$(unit ActiveState) $(unit UnitFileState)" = "inactive disabled"
test "$(stat -c %U:%G:%a $config)" = root:section:640

sed -i 's/^creators = .*/creators = ["alice"]/' $config
chown section $config
cp -p $config /tmp/edited
echo 'SECTIOND_OPTIONS="--addr 127.0.0.1:7474"' > /etc/default/sectiond
systemctl enable --now sectiond
healthy
invite=$(setpriv --reuid section --regid section --clear-groups env HOME=/var/lib/section sectiond --config $config invite alice)
export SECTION_HOME=/tmp/alice
install -d -m 700 $SECTION_HOME /tmp/seed
printf '[control_service]\nendpoint = "http://127.0.0.1:7474"\n' > $SECTION_HOME/config.toml
echo precious > /tmp/seed/file
section agent login alice --invite "$invite"
section fs create p --from /tmp/seed

: An upgrade restarts the service with the new program and the new unit, and keeps the configuration and the data.
before=$(unit MainPID)
dpkg -i /mnt/new.deb
healthy
test "$(unit MainPID)" != "$before"
test "$(readlink "/proc/$(unit MainPID)/exe")" = /usr/bin/sectiond
test "$(unit Description)" = Upgraded
cmp $config /tmp/edited
test "$(stat -c %U:%G:%a $config)" = section:section:640
section fs verify p

: An upgrade leaves a stopped service stopped.
systemctl stop sectiond
dpkg -i /mnt/new.deb
test "$(unit ActiveState)" = inactive

: A wrong configuration fails for good, where it can be seen.
echo 'nonsense = 1' >> $config
systemctl start sectiond
until_unit ActiveState failed
test "$(unit NRestarts) $(unit ExecMainStatus)" = "0 2"
cp /tmp/edited $config

: A service that is killed comes back, however often.
systemctl start sectiond
healthy
kill -KILL "$(unit MainPID)"
until_unit NRestarts 1
healthy
test "$(unit StartLimitIntervalUSec)" = 0

: Removal stops the service, and installing again brings everything back.
before=$(unit MainPID)
dpkg -r section
test ! -e "/proc/$before"
test "$(unit LoadState)" = not-found
dpkg -i /mnt/new.deb
cmp $config /tmp/edited
systemctl start sectiond
healthy
section fs verify p

: A purge takes the configuration, and says that it keeps the data.
dpkg -P section | tee /tmp/said
grep 'Keeping /var/lib/section' /tmp/said
test "$(unit ActiveState)" = inactive
test ! -e /etc/section
test ! -L /etc/systemd/system/multi-user.target.wants/sectiond.service
test "$(cat /var/lib/section/sources/p/file)" = precious
test "$(stat -c %U /var/lib/section)" = section

: An upgrade survives a deleted configuration, and a purge leaves no empty directory.
rm -r /var/lib/section
dpkg -i /mnt/old.deb
rm $config
dpkg -i /mnt/new.deb
dpkg -P section
test ! -e /var/lib/section

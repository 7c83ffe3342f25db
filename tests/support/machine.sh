# shellcheck shell=bash
# A throwaway machine: real systemd, in namespaces of its own, on an overlay of this machine's root. Source this in a
# private mount namespace. Its network is only its own loopback, and all that it writes is in memory.

# Runs a command on the machine.
on_machine() {
    timeout 170 nsenter --all --target "$machine_pid" env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root "$@"
}

halt_machine() {
    cat machine/root/var/log/services >&2 || true
    kill -KILL "${machine_pid:-$bwrap_pid}" || true
    wait "$bwrap_pid" || true
    find "$machine_cgroup" -depth -type d -delete
}

make_machine_root() {
    mkdir machine
    mount -t tmpfs none machine
    mkdir machine/{upper,work,root,cgroup}
    mount -t overlay none -o lowerdir=/,upperdir=machine/upper,workdir=machine/work machine/root
    (
        cd machine/root || exit
        # None of this machine's own services may start, and a container image's policy-rc.d would veto ours.
        rm -rf etc/systemd/system {usr/,}lib/systemd/{system/*.wants,system-generators} usr/sbin/policy-rc.d
        # Nor may a Section that is installed here show through.
        rm -rf etc/section etc/default/sectiond var/lib/section
        # Indexing every man page again would take most of the time of each dpkg run.
        rm -f var/lib/man-db/auto-update
        mkdir -p etc/systemd/system/service.d
        printf '[Service]\nStandardOutput=append:/var/log/services\n' > etc/systemd/system/service.d/log.conf
        printf '[Unit]\nDescription=Nothing to mount or check\n' > etc/systemd/system/sysinit.target
    )
}

boot_machine() {
    make_machine_root
    # systemd needs a cgroup to manage. It gets a new one, beneath ours.
    mount -t cgroup2 none machine/cgroup
    machine_cgroup=$(mktemp -d "$PWD/machine/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)/section-test-XXXXXX")
    chmod 755 "$machine_cgroup"
    (
        echo 0 > "$machine_cgroup/cgroup.procs"
        exec bwrap --unshare-{pid,net,ipc,uts,cgroup} --as-pid-1 --die-with-parent --info-fd 3 \
            --cap-drop CAP_SYS_MODULE --cap-drop CAP_SYS_TIME --cap-drop CAP_SYS_BOOT --cap-drop CAP_MKNOD \
            --bind machine/root / --dev /dev --proc /proc --ro-bind /proc/sys /proc/sys --tmpfs /run \
            --perms 1777 --tmpfs /tmp --ro-bind /sys /sys --bind "$machine_cgroup" /sys/fs/cgroup \
            --ro-bind "$PWD" /mnt --chdir / --clearenv --setenv container section-test \
            /lib/systemd/systemd --unit=multi-user.target 3> machine/info
    ) &
    bwrap_pid=$!
    trap halt_machine EXIT
    until grep -qs child-pid machine/info; do
        kill -0 "$bwrap_pid"
        sleep 0.05
    done
    machine_pid=$(sed -n 's/.*"child-pid": *\([0-9]*\).*/\1/p' machine/info)
    # Until bwrap has become systemd, the new namespaces still show this machine's own root.
    until [ "$(cat "/proc/$machine_pid/comm")" = systemd ] && on_machine systemctl -q is-active multi-user.target; do
        kill -0 "$bwrap_pid"
        sleep 0.05
    done
}

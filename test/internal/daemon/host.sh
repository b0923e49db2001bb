# The first process of a Host. It furnishes the new namespaces, says so, and then
# reaps orphans until its input ends. If a line comes first, systemd takes over.
set -euo pipefail
dir=$1

mkdir -p "$dir"/.host/{etc,etc.work,lib}
mount -t overlay -o "lowerdir=/etc,upperdir=$dir/.host/etc,workdir=$dir/.host/etc.work" etc /etc
mount --bind "$dir/.host/lib" /var/lib
mount -t tmpfs -o mode=0755 run /run
mount -t tmpfs shm /dev/shm
[ ! -d /var/cache/ldconfig ] || mount -t tmpfs cache /var/cache/ldconfig
mkdir /run/bin /run/lock
rm -rf /etc/{cni,containerd,containers,csbx,docker,nerdctl,resolv.conf,hosts}

# New mounts show this network namespace's links and this cgroup namespace's tree.
hierarchies=$(awk '$3 ~ /^cgroup2?$/ && $2 ~ "^/sys/fs/cgroup" { print $3, $2, $4 }' /proc/mounts)
umount --lazy /sys
mount -t sysfs sys /sys
if [[ $hierarchies == "cgroup2 /sys/fs/cgroup "* ]]; then
	mount -t cgroup2 cgroup /sys/fs/cgroup
else
	mount -t tmpfs -o mode=0755 cgroup /sys/fs/cgroup
	while read -r type path options; do
		mkdir "$path"
		mount -t "$type" -o "$(sed 's/,release_agent=[^,]*//' <<<"$options")" cgroup "$path"
	done <<<"$hierarchies"
fi
mount --make-rshared /

# There is no route out. The name server is an address of this namespace.
hostname host
ip link set lo up
ip address add 192.0.2.1/32 dev lo
echo 'nameserver 192.0.2.1' >/etc/resolv.conf
echo '127.0.0.1 localhost host' >/etc/hosts

echo ready
read -r _ || exit 0
exec env container=csbx-test /lib/systemd/systemd --unit=dbus.service </dev/null

#!/bin/bash
# Uses coreutils, util-linux and binutils as a script might. Each may fail,
# for want of privilege or of a device, but must be there. The report tells
# of any that is killed. cksum's default would use AVX unasked, which the lab
# host's guests turn off.
mkdir /tmp/everyday && cd /tmp/everyday || exit
seq 5000 >text
echo 'int twice(int n) { return 2 * n; } int main(void) { return twice(0); }' >twice.c

exec 3>&1
command_not_found_handle() { echo "missing: $1" >&3; }

count=0
while read -r line; do
	eval "$line" </dev/null >/dev/null 2>&1
	((++count))
done <<'END'
cp -a text copy; cp --reflink=auto --sparse=always text sparse
mv copy moved; ln moved hard; ln -sr moved soft; link text linked; unlink linked
install -D -m 755 -o 0 text dir/installed
ls -lRZ --color=always . /dev; stat text; stat -f .; du -a .; df -aT
dd if=text of=block bs=4k conv=sparse,fsync iflag=nocache oflag=direct
dd if=/dev/zero of=/dev/null skip=1 seek=1 count=1
shred -uz -n1 block; truncate -s 1M hole; sync; sync -f text; sync -d text
mkfifo fifo; mknod node c 1 3; chmod -R u+w .; chown -R 0:0 .; chcon -t x text
touch -hd yesterday soft; realpath soft; mktemp -d; rm -r dir
sort --parallel=2 -S 1M -R text | uniq | tac | tee piped | wc
cat text text >both; split -n 2 text; head -c 9 text; shuf -n1 text
timeout 0.2 tail -f --pid=$$ text; timeout -s INT -k 9 0.1 sleep 9
sha256sum text; cksum -a md5 text; base64 text; od text; factor 91; yes | head -1
env -i true; nice -n 5 true; nohup true; stdbuf -oL true; chroot / true
id; groups; whoami; logname; who; pinky; users; uname -a; nproc; tty
date; date -s now; stty -a; tput -T xterm cols
chrt -p 1; chrt -m; chrt -b 0 true; chrt -f 1 true; chrt -d -T 9000 -P 99000 0 true
ionice; ionice -c3 true; taskset 1 true; taskset -p $$; renice -n 1 $$
uclampset -p $$; choom -p $$; prlimit; prlimit --nofile=64 true
setsid -w true; flock text true; setpriv --dump; setpriv --no-new-privs true
setpriv --reuid 1 --regid 1 --clear-groups true
su -c true; runuser -u nobody true
script -qec 'stty -a; tty' /dev/null; more text
lscpu; lsmem; lsblk; lsns; lslocks; lsipc; lslogins -u; findmnt; mountpoint /
ipcmk -M 4096; ipcs; ipcrm -a; dmesg; dmesg -S; logger hello
fallocate -l 1M room; fallocate -d room; mkswap room; blkid room; wipefs room
blockdev --getsize64 room; fstrim -n /; hardlink .; swaplabel room
getopt a -a; mcookie; namei -l soft; rev text; whereis ls; setterm --blank
gcc -g -c twice.c; ar rcs lib.a twice.o; ranlib lib.a; nm -s lib.a
gcc -pg -o twice twice.o; ./twice; gprof twice; gcc -fuse-ld=gold twice.o
objdump -dS twice.o; readelf -aw twice.o; size twice; strings twice; c++filt _Z1fv
addr2line -e twice 0; objcopy --only-keep-debug twice debug; strip twice; elfedit --output-osabi none twice
END
echo "ran $count lines"

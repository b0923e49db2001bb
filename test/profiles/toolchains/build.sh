#!/bin/sh
# usage: build.sh COMPILER PROJECT
# Builds /src/PROJECT in the overlay and runs its own tests. There is no
# optimisation, which makes no other system calls and takes long to emulate.
set -eu
export CC="$1" CFLAGS=-O0
cp -a "/src/$2" /tmp/project
cd /tmp/project

case $2 in
zlib)
	./configure
	make test
	;;
libyaml)
	./configure --disable-static --disable-dependency-tracking
	make -C src
	make -C tests check-TESTS
	;;
cjson)
	# Its tests are older than some of the warnings that it makes errors of.
	cmake -B build -DENABLE_CUSTOM_COMPILER_FLAGS=Off
	make -C build
	ctest --test-dir build --no-tests=error
	;;
esac

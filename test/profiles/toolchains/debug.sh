#!/bin/sh
# usage: debug.sh COMPILER
# Runs a program that leaks under AddressSanitizer, and then under gdb.
set -eu
cd /tmp
cat >leak.c <<'END'
#include <stdlib.h>
void *lose(int size) { return malloc(size); }
int main(void) { for (int i = 0; i < 10; i++) lose(42); return 0; }
END
"$1" -g -fsanitize=address -o checked leak.c
./checked 2>&1 || echo "status $?"
"$1" -g -o plain leak.c
gdb -batch -ex 'break lose' -ex run ./plain 2>&1

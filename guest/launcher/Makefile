# usage: make -C guest/launcher OUTPUT=FILE [STRICT=-Werror]
# The launcher links no library and has no thread pointer, so nothing may need either.
$(OUTPUT): $(wildcard *.c *.h) Makefile
	@gcc -std=gnu17 -O2 -Wall -Wextra $(STRICT) -D_GNU_SOURCE -U_FORTIFY_SOURCE -ffreestanding -fno-stack-protector \
		-fno-pie -no-pie -nostdlib -static -s -o $@ *.c

/* Overflows a buffer for an input that starts with "b". It is for libFuzzer, or with MAIN for AFL++. */
#include <stdlib.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const unsigned char *data, size_t size) {
    char *volatile block = malloc(1);
    if (size > 0 && data[0] == 'b') block[1] = 0;
    free(block);
    return 0;
}

#ifdef MAIN
int main(void) {
    unsigned char data[8];
    return LLVMFuzzerTestOneInput(data, read(0, data, sizeof data));
}
#endif

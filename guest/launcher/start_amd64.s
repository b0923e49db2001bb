#include "textflag.h"

#define SYS_arch_prctl	158
#define SYS_exit_group	231
#define ARCH_SET_FS	0x1002

// Compiled Go finds its goroutine just below the thread pointer, and looks in
// it for the limit of the stack. A goroutine of zeros has none, which leaves
// the kernel to grow the stack.
GLOBL goroutine<>(SB), NOPTR, $1024
GLOBL threadLocal<>(SB), NOPTR, $16

TEXT ·start(SB), NOSPLIT|NOFRAME|TOPFRAME, $0-0
	LEAQ	goroutine<>(SB), AX
	MOVQ	AX, threadLocal<>(SB)
	MOVQ	$ARCH_SET_FS, DI
	LEAQ	threadLocal<>+8(SB), SI
	MOVQ	$SYS_arch_prctl, AX
	SYSCALL
	TESTQ	AX, AX
	JNZ	fail

	MOVQ	SP, AX
	ADJSP	$16
	MOVQ	AX, 0(SP)
	CALL	·launch(SB)
	ADJSP	$-16

fail:
	MOVQ	$125, DI
	MOVQ	$SYS_exit_group, AX
	SYSCALL
	RET

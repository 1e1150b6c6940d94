/* From reset to main, in machine mode. link.ld defines the symbols. */
    .section .text.start, "ax"
    .globl _start
_start:
    la sp, __stack_top

#ifdef __riscv_flen
    li t0, 1 << 13          /* mstatus.FS: the FPU is off after a reset */
    csrs mstatus, t0
    csrw fcsr, zero
#endif
#ifdef __riscv_vector
    li t0, 1 << 9           /* mstatus.VS: so is the vector unit */
    csrs mstatus, t0
#endif

    la a0, __copy_start
    la a1, __copy_end
    la a2, __copy_source
copy:
    bgeu a0, a1, copied
    lw t0, 0(a2)
    sw t0, 0(a0)
    addi a0, a0, 4
    addi a2, a2, 4
    j copy
copied:
    fence.i                 /* some of that was code */

    la a0, __bss_start
    la a1, __bss_end
clear:
    bgeu a0, a1, cleared
    sw zero, 0(a0)
    addi a0, a0, 4
    j clear
cleared:
    call main
    tail board_exit

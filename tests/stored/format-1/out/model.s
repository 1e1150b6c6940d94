/* model, compiled by Rivloom for chip: rv64gcv_zba_zbb_zicbop_zvfh, VLEN 512.
 *
 * model.h describes the interface. This text assembles to the code of model.o:
 *
 *     clang --target=riscv64 -march=rv64gcv_zba_zbb_zicbop_zvfh -mabi=lp64d -c model.s
 */

    .option arch, +f
    .option arch, +m
    .option arch, +zbb
    .option arch, +zicbop
    .option arch, +zve32f
    .option arch, +zve32x
    .option arch, +zve64d
    .option arch, +zve64f
    .option arch, +zve64x
    .option norvc
    .option norelax
    .section .text.model, "ax", @progbits
    .balign 4

    .globl model_run
    .type model_run, @function
model_run:
    addi        sp, sp, -112
    sd          ra, 0(sp)
    sd          s0, 8(sp)
    sd          s1, 16(sp)
    sd          s2, 24(sp)
    sd          s3, 32(sp)
    sd          s4, 40(sp)
    sd          s5, 48(sp)
    sd          s6, 56(sp)
    sd          s7, 64(sp)
    sd          s8, 72(sp)
    sd          s9, 80(sp)
    sd          s10, 88(sp)
    sd          s11, 96(sp)
    addi        a2, a0, 0
    vsetvli     t0, zero, e8, m1, ta, ma
    addi        t1, zero, 64
    beq         t0, t1, .Lrun.4.done
    addi        a0, zero, 3
    jal         zero, .Lrun.2.exit
.Lrun.4.done:
    bne         a5, zero, .Lrun.8.done
    addi        a0, zero, 1
    jal         zero, .Lrun.2.exit
.Lrun.8.done:
    lw          t2, 0(a5)
    addi        t3, zero, 4
    slli        t4, t2, 32
    srai        t5, t4, 32
    slt         t6, t3, t5
    slti        a0, t5, 1
    or          a1, a0, t6
    xori        a5, a1, 1
    bne         a5, zero, .Lrun.12.done
    addi        a0, zero, 1
    jal         zero, .Lrun.2.exit
.Lrun.12.done:
    ld          a0, 0(a3)
    ld          a1, 0(a4)
    addi        a3, t5, 0
    jal         ra, model_matmul_0              /* layer 'p' */
.Llayer3.done:
    addi        a0, zero, 0
.Lrun.2.exit:
    ld          ra, 0(sp)
    ld          s0, 8(sp)
    ld          s1, 16(sp)
    ld          s2, 24(sp)
    ld          s3, 32(sp)
    ld          s4, 40(sp)
    ld          s5, 48(sp)
    ld          s6, 56(sp)
    ld          s7, 64(sp)
    ld          s8, 72(sp)
    ld          s9, 80(sp)
    ld          s10, 88(sp)
    ld          s11, 96(sp)
    addi        sp, sp, 112
    jalr        zero, 0(ra)
    .size model_run, . - model_run

    .globl model_reset
    .type model_reset, @function
model_reset:
    jalr        zero, 0(ra)
    .size model_reset, . - model_reset

/* matmul: 2x16 tile, unroll 3, depth block 3. For p */
    .type model_matmul_0, @function
model_matmul_0:
    vsetivli    zero, 8, e32, m1, ta, ma
    srai        t0, a3, 1
    slli        t1, t0, 1
    sub         t2, zero, t1
    add         t3, t2, a3
    addi        t4, zero, 1
    min         t5, t3, t4
    add         t6, t0, t5
    min         a3, t6, t0
    addi        a4, a0, 24
    addi        a5, a2, 192
    addi        a6, a2, 64
    addi        a7, a2, 128
    addi        s0, a1, 0
    addi        s1, zero, 24
    mul         s2, a3, s1
    add         s3, a4, s2
    bge         zero, a3, .Lmatmul_0.3.done
.Lmatmul_0.4.tile:
    vle32.v     v2, (a2)
    vmv.v.x     v0, zero
    flw         ft1, -12(a4)
    flw         ft0, -24(a4)
    flw         ft3, -8(a4)
    flw         ft2, -20(a4)
    flw         ft5, -4(a4)
    flw         ft4, -16(a4)
    vle32.v     v3, (a6)
    vmv.v.x     v1, zero
    prefetch.r  0(a4)
    vfmacc.vf   v0, ft0, v2
    prefetch.r  0(a5)
    vle32.v     v4, (a7)
    vfmacc.vf   v1, ft1, v2
    vfmacc.vf   v0, ft2, v3
    vfmacc.vf   v1, ft3, v3
    vfmacc.vf   v0, ft4, v4
    vfmacc.vf   v1, ft5, v4
    .insn       4, 0x020012ab                   /* vfrelu.v v5, v0 */
    addi        s4, s0, 32
    .insn       4, 0x0210132b                   /* vfrelu.v v6, v1 */
    vse32.v     v5, (s0)
    addi        a5, a5, 64
    addi        a4, a4, 24
    addi        s0, s0, 64
    vse32.v     v6, (s4)
    bne         a4, s3, .Lmatmul_0.4.tile
.Lmatmul_0.3.done:
    mul         s5, t0, s1
    add         s6, s5, a0
    addi        s7, s6, 12
    slli        s8, t0, 6
    add         s9, a2, s8
    addi        s10, s9, 192
    add         s11, s8, a1
    addi        t0, zero, 12
    mul         t1, t5, t0
    add         t2, s7, t1
    bge         zero, t5, .Lmatmul_0.5.done
.Lmatmul_0.6.tile_2:
    vle32.v     v8, (a2)
    vmv.v.x     v7, zero
    flw         ft7, -8(s7)
    flw         ft6, -12(s7)
    prefetch.r  0(s7)
    flw         ft8, -4(s7)
    prefetch.r  0(s10)
    vle32.v     v9, (a6)
    vfmacc.vf   v7, ft6, v8
    vle32.v     v10, (a7)
    vfmacc.vf   v7, ft7, v9
    addi        s10, s10, 64
    addi        s7, s7, 12
    vfmacc.vf   v7, ft8, v10
    .insn       4, 0x027015ab                   /* vfrelu.v v11, v7 */
    vse32.v     v11, (s11)
    addi        s11, s11, 32
    bne         s7, t2, .Lmatmul_0.6.tile_2
.Lmatmul_0.5.done:
    jalr        zero, 0(ra)
    .size model_matmul_0, . - model_matmul_0

    .section .note.GNU-stack, "", @progbits

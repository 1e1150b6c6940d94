/* The packed weights. Assemble this file in its own folder, or name that folder with -I. */

    .section .rodata.model.weights, "a", @progbits
    .balign 64
    .globl model_weights
    .type model_weights, @object
model_weights:
    .incbin "weights.bin"
    .size model_weights, . - model_weights

    .section .note.GNU-stack, "", @progbits

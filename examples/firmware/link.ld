/* The memories of mcu256.toml. The linker refuses firmware that overflows either. */
MEMORY {
    FLASH (rx) : ORIGIN = 0x20000000, LENGTH = 1M
    RAM (rwx)  : ORIGIN = 0x80000000, LENGTH = 256K
}

ENTRY(_start)

SECTIONS {
    .start : { KEEP(*(.text.start)) } > FLASH

    /* Lowest, so that it cannot grow into the data. It must hold MODEL_STACK_BYTES and main's. */
    .stack (NOLOAD) : { . += 4K; __stack_top = .; } > RAM

    /* start.S copies this from flash. The target runs the model's code from RAM. */
    .data : ALIGN(64) {
        __copy_start = .;
        *(.text.model .data .data.* .sdata .sdata.*)
        . = ALIGN(4);
        __copy_end = .;
    } > RAM AT > FLASH
    __copy_source = LOADADDR(.data);

    .text : { *(.text .text.*) } > FLASH
    .rodata : { *(.rodata .rodata.* .srodata .srodata.*) } > FLASH  /* with the weights */

    .bss (NOLOAD) : ALIGN(4) {
        __bss_start = .;
        *(.sbss .sbss.* .bss .bss.*)
        . = ALIGN(4);
        __bss_end = .;
    } > RAM AT > RAM
}

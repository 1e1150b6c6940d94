"""ISA descriptions, and what follows from them: assembler, disassembler, register rules."""

"""The back end: from loop IR to machine code, with instructions taken from the descriptions."""

"""`python -m rivloom` is the `rivloom` command."""

from rivloom.cli import main

main()

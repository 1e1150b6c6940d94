"""Front ends: each reads one kind of model and states it in the graph primitives."""

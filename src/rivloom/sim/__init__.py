"""The simulator: instruction bodies generated as C from the descriptions, around a written core."""

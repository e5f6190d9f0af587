"""How fast the algorithms are, beside their peers. docs/speed.md gives the method."""

# Vectors of reals, as wide as the build's instruction set, and functions of them.

include "../binding/engine.pxi"

include "../engine.pxi"

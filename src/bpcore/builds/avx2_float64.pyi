from bpcore.builds.baseline_float64 import Engine as Engine

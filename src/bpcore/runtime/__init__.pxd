# What a call needs from the system: scratch memory, threads, and signals.

"""One module for each instruction set and real type; `setup.py` gives each its flags."""

"""Model files and pickles, as plain data. Nothing here knows what a network is."""

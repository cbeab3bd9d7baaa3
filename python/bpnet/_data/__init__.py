"""The user's rows: their conversion, their checks and their scaling."""

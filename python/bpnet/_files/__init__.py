"""Saving, loading and pickling. All three go through the one versioned state in `state`."""

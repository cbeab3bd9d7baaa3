"""Networks in forms that run without Python."""

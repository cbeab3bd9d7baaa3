"""What every layer uses: type aliases, errors, checks of settings, and the thread limit."""

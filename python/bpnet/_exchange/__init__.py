"""Models on their way in from files and other libraries, and out to other runtimes."""

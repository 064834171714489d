"""The words that every other package shares: axes and errors. Only the standard library."""

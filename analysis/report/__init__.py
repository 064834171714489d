"""The answer, in words, tables and charts."""

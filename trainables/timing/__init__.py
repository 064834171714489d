"""When each step ended, and what rate follows."""

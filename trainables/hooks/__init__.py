"""Changes to other people's code. Nothing here imports torch, since a script is hooked before it does."""

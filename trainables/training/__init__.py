"""What is known of a running training: its models, steps and loaders, and the state that they depend on.

Like all that runs in the user's interpreter, it imports only torch and the standard library.
"""

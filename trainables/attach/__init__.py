"""What lives inside the process that trains, be it a script or a workload's loop.

It runs in the user's interpreter, so it imports only torch, the standard library, and modules that do the same.
"""

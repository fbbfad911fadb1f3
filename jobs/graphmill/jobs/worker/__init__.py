"""Doing one task with the engine in a child process. Begin with `entry`.

A new child costs more than a tiny model does, so small models take turns in one. The child is
replaced once a model has failed in it, or has left behind a thread, a process, an open file, much
memory, or a change to the environment, the working directory or the handling of denormal numbers.
"""

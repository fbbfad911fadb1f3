"""The only code that writes to an output or removes from it. Begin with `delivery`.

It keeps these promises. `test_any_sequence_keeps_the_promises` checks them together, through random
edits, crashes, full disks, lost states, other jobs, prunes and interrupted rollbacks.

- A source is never written to, through whichever link or mount the output reaches it.
- A file that someone else wrote or changed is replaced or removed only with `--adopt`.
- A model and its companions go out together, or stay back together.
- A reader that loads a model within its load time gets one whole version, even if we are killed.
- Only what a model server needs is copied, and nothing made from a request is published.
- Pruning removes only this job's files, and only if their source is known to be gone or excluded.
- A rollback restores a unit byte for byte, and runs leave it so.
"""

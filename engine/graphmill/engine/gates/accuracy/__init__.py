"""The accuracy gate: how much of its task's score a lossy candidate loses."""

"""The driver's side of Ray: starting or joining it, and feeding it tasks."""

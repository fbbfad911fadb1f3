"""The pattern rewriter: patterns, rules, the builder they use and the driver that edits."""

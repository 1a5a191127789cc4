"""What makes a reply good. docs/rules.md says what a user needs to know of it."""

"""One question a script, asked through the public API. docs/evidence.md has the answers."""

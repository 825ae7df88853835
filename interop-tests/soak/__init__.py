"""The soak test, which uses every feature at once and checks every message. See README.md."""

"""The chat that runs on the board alone: its C, and the tables and settings that it needs."""

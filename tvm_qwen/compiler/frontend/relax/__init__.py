"""Relax modules as TVM knows them: written for the user, and read from the user."""

"""Helpers with no knowledge of adaptation."""

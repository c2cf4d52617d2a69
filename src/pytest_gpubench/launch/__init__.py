"""Starting ranks, pacing them, and deciding how a case ended."""

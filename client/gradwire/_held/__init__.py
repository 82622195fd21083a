"""Arrays that servers keep between calls: their snapshots, the files that share them, and their placement."""

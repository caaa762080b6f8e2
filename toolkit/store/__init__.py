"""What a run keeps on the disk, and how older formats open."""

"""Guards: each admits now, makes the caller wait, or rejects."""

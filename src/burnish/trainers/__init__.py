"""One base class, and a thin trainer for each method."""

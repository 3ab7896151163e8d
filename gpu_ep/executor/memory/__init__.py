"""Device and pinned memory. It is given byte counts, and knows no plan."""

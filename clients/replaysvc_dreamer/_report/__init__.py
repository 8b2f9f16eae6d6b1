"""What a run shows of itself: metrics, videos and its log folder."""

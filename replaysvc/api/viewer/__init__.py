"""What the server does for the viewer. Its routes may change in any release."""

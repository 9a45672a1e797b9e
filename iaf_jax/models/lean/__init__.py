"""Our own network, built for accuracy per second. docs/models.md credits its sources."""

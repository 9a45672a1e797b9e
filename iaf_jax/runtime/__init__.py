"""What a process needs around the work: devices, clusters, threads, atomic files and caches."""

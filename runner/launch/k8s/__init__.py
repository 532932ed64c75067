"""Jobs as Indexed Jobs. The cluster shares no file system with this machine, so the run is mirrored on a claim."""
